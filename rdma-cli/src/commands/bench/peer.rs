//! One end of one queue pair of a run.

use std::sync::Arc;

use rdma_async::{
    Access, Buffer, BufferPool, CompletionQueue, CompletionQueueOptions, Connection,
    ConnectionOptions, Device, ExposedMemory, ProtectionDomain, QueuePair, QueuePairOptions,
    RemoteRegion, Wait,
};

use super::plan::{Operation, Plan};
use crate::commands::network::{self, Network};
use crate::failure::Result;
use crate::values::address::Endpoint;

pub const GONE: &str = "the peer disconnected during the run";
/// The reason that the first release gives for refusing a plan in the second format.
const UNKNOWN_FORMAT: &str = "the client is not `rdmactl bench`";

pub enum Peer {
    Connected(Arc<Connection>),
    Loopback(QueuePair, BufferPool),
}

pub fn sized(options: ConnectionOptions, plan: Plan) -> ConnectionOptions {
    // Calls are measured with the options that a service has by default.
    if plan.operation == Operation::Call {
        return options;
    }
    options
        .max_message_size(plan.longest_message())
        // The keep-alive needs a slot in the send queue too.
        .send_depth(plan.in_flight() + 1)
        .receive_depth(plan.receives())
}

pub async fn connect(
    server: &Endpoint,
    options: ConnectionOptions,
    plan: Plan,
) -> Result<Connection> {
    let options = sized(options, plan).private_data(plan.to_bytes());
    match network::connect(server, &options).await {
        Err(error) if error.to_string().ends_with(UNKNOWN_FORMAT) => Err(format!(
            "{server} runs an older rdmactl, without call, --queue-pairs and --bidirectional"
        )
        .into()),
        connection => connection,
    }
}

impl Peer {
    pub fn loopback(
        device: &Device,
        network: &Network,
        wait: Wait,
        plan: Plan,
    ) -> Result<[Self; 2]> {
        let domain = ProtectionDomain::new(device)?;
        let sizes =
            QueuePairOptions::new().send_depth(plan.in_flight()).receive_depth(plan.receives());
        let sizes = network.traffic_class.into_iter().fold(sizes, QueuePairOptions::traffic_class);
        let sizes = network.peer_timeout.into_iter().fold(sizes, QueuePairOptions::peer_timeout);
        let queue = CompletionQueue::new(
            device,
            &CompletionQueueOptions::new().capacity(2 * sizes.room()).wait(wait),
        )?;
        let make = || {
            let pair = QueuePair::with_queue(&domain, &queue, &sizes)?;
            let pool = BufferPool::new(
                &domain,
                plan.longest_message(),
                plan.receives() + plan.depth as usize,
            )?;
            (0..plan.receives())
                .try_for_each(|_| Ok::<_, rdma_async::Error>(pair.post_recv(pool.try_take()?)?))?;
            Ok::<_, rdma_async::Error>(Self::Loopback(pair, pool))
        };
        let (near, far) = (make()?, make()?);
        near.pair().connect(&far.pair().endpoint()?)?;
        far.pair().connect(&near.pair().endpoint()?)?;
        Ok([near, far])
    }

    pub fn pair(&self) -> &QueuePair {
        match self {
            Self::Connected(connection) => connection.queue_pair(),
            Self::Loopback(pair, _) => pair,
        }
    }

    pub async fn recv(&self) -> rdma_async::Result<Option<Buffer>> {
        match self {
            Self::Connected(connection) => connection.recv().await,
            Self::Loopback(pair, pool) => {
                let message = pair.recv().await?.into_buffer();
                pair.post_recv(pool.try_take()?)?;
                Ok(message)
            }
        }
    }

    pub async fn close(&self) -> rdma_async::Result<()> {
        match self {
            Self::Connected(connection) => connection.close().await,
            Self::Loopback(..) => Ok(()),
        }
    }

    /// Sends a short message that is not measured.
    pub async fn send(&self, bytes: &[u8]) -> rdma_async::Result<()> {
        let mut message = self.pair().domain().allocate(bytes.len())?;
        message.copy_from(bytes)?;
        self.pair().send(message).await?;
        Ok(())
    }

    /// Exposes memory for the peer's operations, and sends its region to the peer.
    pub async fn offer_memory(&self, plan: Plan) -> Result<ExposedMemory> {
        let access = match plan.operation {
            Operation::Atomic => Access::ATOMIC,
            _ => Access::READ | Access::WRITE,
        };
        let domain = self.pair().domain();
        let memory = domain.expose(domain.allocate(plan.size as usize)?, access)?;
        self.send(&memory.remote().to_bytes()).await?;
        Ok(memory)
    }

    /// Receives what the peer's [`Self::offer_memory`] sent.
    pub async fn receive_region(&self) -> Result<RemoteRegion> {
        let message = self.recv().await?.ok_or(GONE)?;
        RemoteRegion::from_bytes(&message)
            .map_err(|_| "the peer's first message is not one of `rdmactl bench`".into())
    }
}
