//! Keeps operations in flight, and counts those that complete.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use hdrhistogram::Histogram;
use rdma_async::{BufferPool, RemoteRegion, Request, Work};
use rdma_rpc::Bytes;
use tokio::task::JoinSet;

use super::control::PAYLOAD_BYTE;
use super::peer::{GONE, Peer};
use super::plan::{Operation, Plan};
use crate::failure::{Error, Result};

pub const LONGEST_LATENCY_NS: u64 = 3_600_000_000_000;

/// A queue pair, and the memory at its far end.
#[derive(Clone)]
pub struct Target {
    pub peer: Arc<Peer>,
    pub remote: RemoteRegion,
}

/// Operations that go on until they are stopped, or this is dropped.
pub struct Load {
    tasks: JoinSet<Result<u64>>,
    shared: Arc<Shared>,
    start: Instant,
}

struct Shared {
    plan: Plan,
    is_over: AtomicBool,
    latencies: Mutex<Histogram<u64>>,
}

pub struct Measurement {
    pub operations: u64,
    pub elapsed: Duration,
    /// In nanoseconds. It is empty unless the plan asks for latencies.
    pub latencies: Histogram<u64>,
}

impl Load {
    pub fn start(targets: &[Target], plan: Plan) -> Result<Self> {
        let latencies = Mutex::new(Histogram::new_with_max(LONGEST_LATENCY_NS, 3)?);
        let shared = Arc::new(Shared { plan, is_over: false.into(), latencies });
        let mut tasks = JoinSet::new();
        for Target { peer, remote } in targets {
            let pool = BufferPool::new(peer.pair().domain(), plan.size as usize, plan.in_flight())?;
            let works = (0..plan.depth).map(|_| work(plan, &pool, *remote));
            if plan.pipeline {
                tasks.spawn(shared.clone().pipeline(peer.clone(), works.collect::<Result<_>>()?));
                continue;
            }
            for work in works {
                tasks.spawn(shared.clone().repeat(peer.clone(), work?));
            }
        }
        Ok(Self { tasks, shared, start: Instant::now() })
    }

    /// Also keeps the plan's calls in flight on `client`.
    pub fn add_calls(&mut self, client: &rdma_rpc::Client) {
        let body = Bytes::from(vec![PAYLOAD_BYTE; self.shared.plan.size as usize]);
        for _ in 0..self.shared.plan.depth {
            self.tasks.spawn(self.shared.clone().repeat_call(client.clone(), body.clone()));
        }
        self.start = Instant::now();
    }

    /// Waits for an operation to fail, which is the only way for a task to end early.
    pub async fn failure(&mut self) -> Error {
        match self.tasks.join_next().await {
            Some(Ok(Err(error))) => error,
            Some(Err(panic)) => panic.into(),
            Some(Ok(Ok(_))) | None => unreachable!("the tasks run until they are stopped"),
        }
    }

    /// Starts no more operations, and waits for those in flight.
    pub async fn stop(self) -> Result<Measurement> {
        let Self { tasks, shared, start } = self;
        shared.is_over.store(true, Ordering::Relaxed);
        let rounds: u64 = tasks.join_all().await.into_iter().sum::<Result<_>>()?;
        let (operations, elapsed) = (rounds * u64::from(shared.plan.batch), start.elapsed());
        Ok(Measurement { operations, elapsed, latencies: shared.latencies().clone() })
    }
}

fn work(plan: Plan, pool: &BufferPool, remote: RemoteRegion) -> Result<Work> {
    let request = || {
        let mut buffer = pool.try_take()?;
        buffer.set_len(plan.size as usize)?;
        // Write to the buffer. The kernel maps all untouched pages to one page of zeros, which
        // would always be in the cache and flatter the result.
        buffer.fill(PAYLOAD_BYTE);
        Ok(match plan.operation {
            Operation::Send => Request::send(buffer),
            Operation::Write => Request::write(buffer, remote),
            Operation::Read => Request::read(buffer, remote),
            Operation::Atomic => Request::fetch_add(buffer, remote, 1),
            Operation::Call => unreachable!("a run of calls has no targets"),
        })
    };
    match plan.batch {
        1 => request().map(Work::from),
        batch => (0..batch).map(|_| request()).collect::<Result<Vec<_>>>().map(Work::from),
    }
}

impl Shared {
    fn latencies(&self) -> MutexGuard<'_, Histogram<u64>> {
        self.latencies.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Keeps all of `works` in one pipeline, and returns how many operations completed.
    async fn pipeline(self: Arc<Self>, peer: Arc<Peer>, works: Vec<Work>) -> Result<u64> {
        let (mut pipeline, mut completed) = (peer.pair().pipeline(), 0);
        for work in works {
            pipeline.push(work)?;
        }
        while let Some(result) = pipeline.next().await {
            let work = result?.into_work();
            completed += 1;
            if !self.is_over.load(Ordering::Relaxed) {
                pipeline.push(work)?;
            }
        }
        Ok(completed)
    }

    /// Returns how many calls it made.
    async fn repeat_call(self: Arc<Self>, client: rdma_rpc::Client, body: Bytes) -> Result<u64> {
        let mut calls = 0;
        while calls == 0 || !self.is_over.load(Ordering::Relaxed) {
            let start = self.plan.latency.then(Instant::now);
            if client.call(0, body.clone()).await?.len() != body.len() {
                return Err("the server's reply is not an echo".into());
            }
            calls += 1;
            if let Some(start) = start {
                self.latencies().saturating_record(start.elapsed().as_nanos() as u64);
            }
        }
        Ok(calls)
    }

    /// Returns how many times it executed `work`.
    async fn repeat(self: Arc<Self>, peer: Arc<Peer>, mut work: Work) -> Result<u64> {
        let (pair, mut rounds) = (peer.pair(), 0);
        while rounds == 0 || !self.is_over.load(Ordering::Relaxed) {
            let start = self.plan.latency.then(Instant::now);
            work = pair.execute(work).await?.into_work();
            rounds += 1;
            let Some(start) = start else { continue };
            for _ in (0..self.plan.batch).filter(|_| self.plan.echoes()) {
                peer.recv().await?.ok_or(GONE)?;
            }
            self.latencies().saturating_record(start.elapsed().as_nanos() as u64);
        }
        Ok(rounds)
    }
}
