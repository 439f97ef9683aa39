//! A large body that is open for the peer to read.

use std::sync::Arc;

use rdma_async::{Grant, ReadOnly, RemoteRegion};

use super::budget::Charge;
use super::shared::Shared;
use crate::body::{Body, Content, MemoryRange, Source};
use crate::error::Result;

/// Dropping this ends the peer's access before it lets go of the bytes, by the order of the fields.
pub(crate) struct Offer {
    grant: Grant,
    _source: Arc<dyn Source>,
    _charge: Charge,
}

impl Offer {
    /// Opens `body`, which must not be empty, to this connection's peer.
    pub async fn new(shared: &Shared, body: Body, charge: Charge) -> Result<Box<Self>> {
        let len = body.len();
        let source = match body.0 {
            Content::Registered(source) => source,
            Content::Bytes(bytes) => {
                let memory = shared.register(ReadOnly(bytes), len).await?;
                Arc::new(MemoryRange(Box::new(memory), 0..len))
            }
        };
        let grant = source.grant(&shared.pair).await.map_err(|cause| shared.explain(cause))?;
        Ok(Box::new(Self { grant, _source: source, _charge: charge }))
    }

    pub fn region(&self) -> RemoteRegion {
        self.grant.remote()
    }
}
