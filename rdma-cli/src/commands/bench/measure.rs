//! The client's part of a run.

use std::sync::Arc;
use std::time::Duration;

use rdma_async::{Connection, DataPath, ExposedMemory, RemoteRegion};
use tokio::task::JoinSet;
use tokio::time::timeout;

use super::call;
use super::control::Control;
use super::load::{Load, Target};
use super::peer::{GONE, Peer};
use super::plan::Plan;
use super::report::{Report, Throughput};
use crate::Outcome;
use crate::failure::Result;
use crate::interrupt::Interrupt;
use crate::output::print_status;

/// How long a server may take to prepare its memory.
const OFFER_TIMEOUT: Duration = Duration::from_secs(10);
const OFFER_REMARK_DELAY: Duration = Duration::from_secs(1);

pub struct Client {
    plan: Plan,
    device: String,
    path: Option<DataPath>,
    targets: Vec<Target>,
    /// A run of calls has these instead of targets.
    callers: Vec<rdma_rpc::Client>,
    /// The memory for the server's operations, in a bidirectional run.
    _exposed: Vec<ExposedMemory>,
}

impl Client {
    pub async fn new(peers: Vec<Peer>, plan: Plan) -> Result<Self> {
        let (mut targets, mut exposed) = (Vec::new(), Vec::new());
        for peer in peers {
            let remote = receive_offer(&peer).await?;
            if plan.bidirectional {
                exposed.push(peer.offer_memory(plan).await?);
            }
            targets.push(Target { peer: Arc::new(peer), remote });
        }
        let device = targets[0].peer.pair().domain().device().name().to_owned();
        let path = targets[0].peer.pair().data_path();
        Ok(Self { plan, device, path, targets, callers: Vec::new(), _exposed: exposed })
    }

    pub fn of_calls(connections: Vec<Connection>, plan: Plan) -> Result<Self> {
        let device = connections[0].device().name().to_owned();
        let path = Some(connections[0].data_path());
        let callers =
            connections.into_iter().map(|it| call::client(it, plan)).collect::<Result<_>>()?;
        Ok(Self { plan, device, path, targets: Vec::new(), callers, _exposed: Vec::new() })
    }

    /// Warms up and then measures. After an interrupt it reports on the time until then.
    pub async fn measure(
        &self,
        size: u32,
        duration: Duration,
        interrupt: &Interrupt,
    ) -> Result<Report> {
        let plan = Plan { size, ..self.plan };
        let warm_up = self.phase(plan, duration / 10, interrupt).await?;
        if interrupt.has_arrived() {
            Ok(warm_up)
        } else {
            self.phase(plan, duration, interrupt).await
        }
    }

    pub async fn close(self) -> Outcome {
        for target in &self.targets {
            target.peer.close().await?;
        }
        Ok(())
    }

    async fn phase(&self, plan: Plan, duration: Duration, interrupt: &Interrupt) -> Result<Report> {
        let steered = if plan.bidirectional { &self.targets[..] } else { &[] };
        let mut reverse = JoinSet::new();
        for Target { peer, .. } in steered {
            peer.send(&Control::Start { size: plan.size }.to_bytes()).await?;
            reverse.spawn(receive_until_done(peer.clone()));
        }
        let mut load = Load::start(&self.targets, plan)?;
        self.callers.iter().for_each(|client| load.add_calls(client));
        if let Some(Ok(error)) = interrupt.unless_arrived(timeout(duration, load.failure())).await {
            return Err(error);
        }
        let forward = load.stop().await?;
        for Target { peer, .. } in steered {
            peer.send(&Control::Stop.to_bytes()).await?;
        }
        let reverse = reverse.join_all().await.into_iter().collect::<Result<Vec<_>>>()?;
        Ok(Report::new(plan, &self.device, &forward, &reverse).with_path(self.path))
    }
}

/// Waits for the server's memory. A server that is not ours, such as rping, accepts any client and
/// then says nothing, so only time tells it from one of ours that is slow.
async fn receive_offer(peer: &Peer) -> Result<RemoteRegion> {
    if let Ok(region) = timeout(OFFER_REMARK_DELAY, peer.receive_region()).await {
        return region;
    }
    print_status("connected, and waiting for the server to speak; a ping server never will");
    timeout(OFFER_TIMEOUT - OFFER_REMARK_DELAY, peer.receive_region()).await.map_err(|_| {
        format!("the server sent nothing in {OFFER_TIMEOUT:?}; is it `rdmactl bench`?")
    })?
}

/// Takes the server's measured messages, if it sends any, and then its count of operations.
async fn receive_until_done(peer: Arc<Peer>) -> Result<Throughput> {
    loop {
        let message = peer.recv().await?.ok_or(GONE)?;
        if let Some(Control::Done { operations, elapsed }) = Control::parse(&message) {
            return Ok(Throughput::new(operations, elapsed));
        }
    }
}
