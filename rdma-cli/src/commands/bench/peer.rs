//! One end of a benchmark run, and what the server does during it.

use std::error::Error;

use rdma_async::{
    Access, Buffer, BufferPool, CompletionQueue, CompletionQueueOptions, Connection,
    ConnectionOptions, Device, ProtectionDomain, QueuePair, QueuePairOptions, RequestListener,
    Wait,
};

use super::plan::{Operation, Plan};
use crate::output::print_status;

type Result<T> = std::result::Result<T, Box<dyn Error + Send + Sync>>;

pub enum Peer {
    Connected(Box<Connection>),
    Loopback(QueuePair, BufferPool),
}

fn sized(options: ConnectionOptions, plan: Plan) -> ConnectionOptions {
    options
        .max_message_size(plan.longest_message())
        // The keep-alive needs a slot in the send queue too.
        .send_depth(plan.in_flight() + 1)
        .receive_depth(plan.receives())
}

impl Peer {
    pub async fn connect(address: &str, options: ConnectionOptions, plan: Plan) -> Result<Self> {
        let options = sized(options, plan).private_data(plan.to_bytes());
        let connection = Connection::connect_with(address, &options).await.map_err(|error| {
            let reason = String::from_utf8_lossy(error.rejection_data().unwrap_or_default());
            match reason.trim_end_matches('\0') {
                "" => error.to_string(),
                reason => format!("the server refused the run: {}", reason.escape_debug()),
            }
        })?;
        Ok(Self::Connected(Box::new(connection)))
    }

    /// Waits for a client that asks for `operation`.
    pub async fn accept(
        address: &str,
        options: ConnectionOptions,
        operation: Operation,
    ) -> Result<(Self, Plan)> {
        let listener = RequestListener::bind_with(address, &options).await?;
        print_status(format_args!("listening on {}", listener.local_addr()));
        loop {
            let request = listener.next().await?;
            let reason = match Plan::from_bytes(request.private_data()) {
                Ok(plan) if plan.operation == operation => {
                    let connection = request.accept(&sized(options, plan)).await?;
                    return Ok((Self::Connected(Box::new(connection)), plan));
                }
                Ok(plan) => format!("it serves {operation}, not {}", plan.operation),
                Err(reason) => reason,
            };
            print_status(format_args!("refused {}: {reason}", request.peer_addr()));
            request.reject(reason.as_bytes())?;
        }
    }

    pub fn loopback(
        device: &Device,
        traffic_class: Option<u8>,
        wait: Wait,
        plan: Plan,
    ) -> Result<[Self; 2]> {
        let domain = ProtectionDomain::new(device)?;
        let sizes =
            QueuePairOptions::new().send_depth(plan.in_flight()).receive_depth(plan.receives());
        let sizes = traffic_class.into_iter().fold(sizes, QueuePairOptions::traffic_class);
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

    /// Exposes memory and sends its region to the client. Then receives messages, and echoes them
    /// if the plan says so, until the client disconnects.
    pub async fn serve(self, plan: Plan) -> rdma_async::Result<()> {
        let (pair, domain) = (self.pair(), self.pair().domain());
        let access = if plan.operation == Operation::Atomic {
            Access::ATOMIC
        } else {
            Access::READ | Access::WRITE
        };
        let memory = domain.expose(domain.allocate(plan.size as usize)?, access)?;
        let mut offer = domain.allocate(64)?;
        offer.copy_from(&memory.remote().to_bytes())?;
        pair.send(offer).await?;
        while let Some(message) = self.recv().await? {
            if plan.echoes() {
                pair.send(message).await?;
            }
        }
        Ok(())
    }
}
