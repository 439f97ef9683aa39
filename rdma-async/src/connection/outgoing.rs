//! Where a connection's buffers for sending come from.

use std::pin::Pin;
use std::task::{Context, Poll, Waker};

use futures::FutureExt;
use rdma_core::{Buffer, BufferPool, BufferQuota, Result};

pub(super) struct Outgoing {
    pub pool: BufferPool,
    /// If the pool is shared, this limits the connection's part of it.
    pub quota: Option<BufferQuota>,
}

impl Outgoing {
    /// Takes an empty buffer if that needs no waiting.
    #[inline(always)]
    pub fn try_take(&self) -> Option<Result<Buffer>> {
        if self.quota.is_some() {
            return self.take().now_or_never();
        }
        match Pin::new(&mut self.pool.take()).poll(&mut Context::from_waker(Waker::noop())) {
            Poll::Ready(buffer) => Some(buffer),
            Poll::Pending => None,
        }
    }

    /// Waits for an empty buffer. Cancelling loses none.
    #[inline]
    pub async fn take(&self) -> Result<Buffer> {
        let Some(quota) = &self.quota else { return self.pool.take().await };
        let permit = quota.acquire().await;
        let mut buffer = self.pool.take().await?;
        permit.attach(&mut buffer).map(|()| buffer)
    }
}
