//! The server's part of a run.

use std::fmt;
use std::net::SocketAddr;
use std::sync::Arc;

use rdma_async::{ConnectionOptions, Device, ErrorKind, RecvHalf};
use serde::Serialize;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};
use tokio::task::JoinSet;

use super::call;
use super::control::Control;
use super::load::{Load, Target};
use super::peer::{self, Peer};
use super::plan::{MAX_BYTES_IN_FLIGHT, Operation, Plan};
use crate::Outcome;
use crate::commands::network::Program;
use crate::commands::server::{Run, Session};

/// The most bytes in flight over all of a server's clients. It is twice one run's limit, so that
/// a run can start while the last is still being cleared away.
const SERVER_BYTES_IN_FLIGHT: usize = 2 * MAX_BYTES_IN_FLIGHT as usize;

/// One connection that a server has admitted.
pub struct Admitted {
    plan: Plan,
    _bytes_in_flight: OwnedSemaphorePermit,
}

/// Returns the function that admits the clients of a server of `operation`.
pub fn admitter(operation: Operation) -> impl Fn(&[u8]) -> Result<Admitted, String> {
    let budget = Arc::new(Semaphore::new(SERVER_BYTES_IN_FLIGHT));
    move |private_data| {
        Program::Bench.check_client(private_data)?;
        let plan = Plan::from_bytes(private_data)?;
        if plan.operation != operation {
            return Err(format!("it serves {operation}, not {}", plan.operation));
        }
        let permit = budget.clone().try_acquire_many_owned(plan.size * plan.depth * plan.batch);
        let permit = permit.map_err(|_| "the server's memory is in use for other clients")?;
        Ok(Admitted { plan, _bytes_in_flight: permit })
    }
}

impl Session for Admitted {
    type Report = Served;

    fn options(&self, options: ConnectionOptions) -> ConnectionOptions {
        peer::sized(options, self.plan)
    }

    fn run(&self) -> Run {
        Run { id: self.plan.run_id, connections: self.plan.queue_pairs }
    }

    async fn serve(&mut self, receiver: RecvHalf) -> Outcome {
        // In a task of its own, a message's wake-up does not also poll the server's wait for Ctrl-C.
        let (mut task, connection) = (JoinSet::new(), receiver.connection().clone());
        match self.plan.operation {
            Operation::Call => task.spawn(call::serve(connection, self.plan)),
            Operation::Send if !self.plan.echoes() && !self.plan.bidirectional => {
                task.spawn(discard(receiver, self.plan))
            }
            _ => task.spawn(serve(Arc::new(Peer::Connected(connection)), self.plan)),
        };
        task.join_all().await.into_iter().collect()
    }

    async fn serve_rails(&mut self, peer: &rdma_async::Peer) -> Outcome {
        super::rails::serve(peer, self.plan).await
    }

    fn report(self, client: SocketAddr, device: &Device) -> Served {
        Served { plan: self.plan, client, device: device.name().to_owned() }
    }
}

/// Exposes memory and sends its region to the client. Then receives messages until the client
/// disconnects, and echoes or obeys them as the plan says.
pub async fn serve(peer: Arc<Peer>, plan: Plan) -> Outcome {
    let _memory = peer.offer_memory(plan).await?;
    if plan.bidirectional {
        let remote = peer.receive_region().await?;
        return serve_both_ways(Target { peer, remote }, plan).await;
    }
    while let Some(message) = peer.recv().await? {
        if plan.echoes() {
            match peer.pair().send(message).await.map_err(rdma_async::Error::from) {
                // A client may disconnect before it has acknowledged its last echo.
                Err(error) if error.kind() == ErrorKind::Disconnected => break,
                sent => _ = sent?,
            }
        }
    }
    Ok(())
}

/// Takes messages that flow one way as a fast receiver would, on a half that posts receives in chains.
async fn discard(mut receiver: RecvHalf, plan: Plan) -> Outcome {
    let _memory = Peer::Connected(receiver.connection().clone()).offer_memory(plan).await?;
    while receiver.recv().await?.is_some() {}
    Ok(())
}

async fn serve_both_ways(target: Target, plan: Plan) -> Outcome {
    let (peer, mut load) = (target.peer.clone(), None);
    while let Some(message) = peer.recv().await? {
        let Some(control) = Control::parse(&message) else { continue };
        drop(message);
        match (control, load.take()) {
            (Control::Start { size }, None) if (1..=plan.size).contains(&size) => {
                load = Some(Load::start(std::slice::from_ref(&target), Plan { size, ..plan })?);
            }
            (Control::Stop, Some(load)) => {
                let measured = load.stop().await?;
                let done =
                    Control::Done { operations: measured.operations, elapsed: measured.elapsed };
                match peer.send(&done.to_bytes()).await {
                    Err(error) if error.kind() == ErrorKind::Disconnected => break,
                    sent => sent?,
                }
            }
            _ => return Err("the client sent a message that does not fit its run".into()),
        }
    }
    Ok(())
}

#[derive(Serialize)]
pub struct Served {
    #[serde(flatten)]
    plan: Plan,
    client: SocketAddr,
    device: String,
}

impl fmt::Display for Served {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { plan: Plan { operation, size, .. }, client, device } = self;
        write!(
            f,
            "served {operation} of up to {size} bytes to {client} on {}",
            device.escape_debug()
        )
    }
}
