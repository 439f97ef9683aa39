//! Both ends of a run over several rails, in which each operation is one transfer.

use std::time::{Duration, Instant};

use futures::future::try_join_all;
use hdrhistogram::Histogram;
use rdma_async::{
    Access, ConnectionOptions, LocalMemory, Mapping, Page, Peer, RemoteMemory, Transfer,
};

use super::control::PAYLOAD_BYTE;
use super::load::{LONGEST_LATENCY_NS, Measurement};
use super::plan::{Operation, Plan};
use super::report::Report;
use crate::Outcome;
use crate::commands::rails::{self, RailsReport};
use crate::failure::{Result, Usage};
use crate::interrupt::Interrupt;
use crate::values::address::Endpoint;

pub struct Client {
    plan: Plan,
    peer: Peer,
    memory: LocalMemory<Mapping>,
    remote: RemoteMemory,
}

fn memory(peer: &Peer, len: usize) -> Result<LocalMemory<Mapping>> {
    let mut memory = Mapping::new(len)?;
    memory.fill(PAYLOAD_BYTE);
    Ok(peer.domain().register(memory)?)
}

impl Client {
    pub async fn connect(
        servers: &[Endpoint],
        options: &ConnectionOptions,
        plan: Plan,
    ) -> Result<Self> {
        if !matches!(plan.operation, Operation::Write | Operation::Read) {
            return Err(Usage("several addresses are for `write` and `read`".into()).into());
        } else if !plan.is_plain() {
            let problem =
                "with several addresses, only --size, --depth, --seconds and --latency shape a run";
            return Err(Usage(problem.into()).into());
        }
        let peer = rails::connect(servers, options, &plan.to_bytes()).await?;
        let remote = rails::receive_memory(&peer).await?;
        let memory = memory(&peer, plan.size as usize * plan.in_flight())?;
        Ok(Self { plan, peer, memory, remote })
    }

    /// Warms up and then measures. After an interrupt it reports on the time until then.
    pub async fn measure(
        &self,
        size: u32,
        duration: Duration,
        interrupt: &Interrupt,
    ) -> Result<Report> {
        self.phase(size, duration / 10, interrupt).await?;
        let before = self.peer.rails();
        let measured = self.phase(size, duration, interrupt).await?;
        let report = Report::new(
            Plan { size, ..self.plan },
            self.peer.domain().device().name(),
            &measured,
            &[],
        );
        Ok(report.with_rails(RailsReport::new(&self.peer, &before)))
    }

    pub async fn close(self) -> Outcome {
        Ok(self.peer.close().await?)
    }

    async fn phase(
        &self,
        size: u32,
        duration: Duration,
        interrupt: &Interrupt,
    ) -> Result<Measurement> {
        let (start, size) = (Instant::now(), size as usize);
        let latencies = std::cell::RefCell::new(Histogram::new_with_max(LONGEST_LATENCY_NS, 3)?);
        let repeat = async |lane: usize| -> Result<()> {
            loop {
                let (posted, transfer) = (
                    Instant::now(),
                    match self.plan.operation {
                        Operation::Read => Transfer::read_from(&self.memory, &self.remote),
                        _ => Transfer::write_to(&self.memory, &self.remote),
                    },
                );
                self.peer.transfer(transfer.pages([Page::new(lane * size, 0, size)])).await?;
                latencies.borrow_mut().saturating_record(posted.elapsed().as_nanos() as u64);
                if start.elapsed() >= duration || interrupt.has_arrived() {
                    return Ok(());
                }
            }
        };
        try_join_all((0..self.plan.in_flight()).map(repeat)).await?;
        let latencies = latencies.into_inner();
        Ok(Measurement { operations: latencies.len(), elapsed: start.elapsed(), latencies })
    }
}

/// Grants the client memory until it closes.
pub async fn serve(peer: &Peer, plan: Plan) -> Outcome {
    let memory = memory(peer, plan.size as usize)?;
    let grant = peer.grant(&memory, .., Access::READ | Access::WRITE).await?;
    peer.send(&grant.remote().to_bytes()).await?;
    while peer.recv().await?.is_some() {}
    Ok(())
}
