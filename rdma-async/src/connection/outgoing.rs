//! Where a connection's buffers for sending come from.

use rdma_core::{Buffer, BufferPool, BufferQuota, Result};

pub(super) struct Outgoing {
    pub pool: BufferPool,
    /// If the pool is shared, this limits the connection's part of it.
    pub quota: Option<BufferQuota>,
}

impl Outgoing {
    /// Waits for an empty buffer. Cancelling loses none.
    #[inline]
    pub async fn take(&self) -> Result<Buffer> {
        let Some(quota) = &self.quota else { return self.pool.take().await };
        let permit = quota.acquire().await;
        let mut buffer = self.pool.take().await?;
        permit.attach(&mut buffer).map(|()| buffer)
    }
}
