//! The client's part: keeps operations in flight, and counts those that complete.

use std::error::Error;
use std::fmt;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, PoisonError};
use std::time::{Duration, Instant};

use hdrhistogram::Histogram;
use rdma_async::{BufferPool, RemoteRegion, Request, Work};
use serde::Serialize;
use tokio::task::JoinSet;

use super::peer::Peer;
use super::plan::{Operation, Plan};

type Result<T> = std::result::Result<T, Box<dyn Error + Send + Sync>>;

const GONE: &str = "the server disconnected during the run";

struct Run {
    end: Peer,
    plan: Plan,
    is_over: AtomicBool,
    /// The latencies, in nanoseconds.
    times: Mutex<Histogram<u64>>,
}

pub async fn run(end: Peer, plan: Plan, duration: Duration) -> Result<Report> {
    let remote = RemoteRegion::from_bytes(&end.recv().await?.ok_or(GONE)?)?;
    let pool = BufferPool::new(end.pair().domain(), plan.size as usize, plan.in_flight())?;
    let times = Mutex::new(Histogram::new_with_max(3_600_000_000_000, 3)?);
    let run = Arc::new(Run { end, plan, is_over: false.into(), times });
    run.phase(&pool, remote, duration / 10).await?;
    run.times().reset();
    let (operations, elapsed) = run.phase(&pool, remote, duration).await?;
    run.end.close().await?;

    let (times, rate) = (run.times(), operations as f64 / elapsed.as_secs_f64());
    let micros = |quantile| plan.latency.then(|| times.value_at_quantile(quantile) as f64 / 1e3);
    Ok(Report {
        plan,
        device: run.end.pair().domain().device().name().to_owned(),
        operations,
        ns_per_op: 1e9 / rate,
        ops_per_s: rate,
        bytes_per_s: rate * f64::from(plan.size),
        p50_us: micros(0.5),
        p99_us: micros(0.99),
    })
}

impl Run {
    fn times(&self) -> std::sync::MutexGuard<'_, Histogram<u64>> {
        self.times.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Runs for `duration`, and waits for the operations still in flight. Returns how many
    /// operations completed, and how long that took.
    async fn phase(
        self: &Arc<Self>,
        pool: &BufferPool,
        remote: RemoteRegion,
        duration: Duration,
    ) -> Result<(u64, Duration)> {
        let mut tasks = JoinSet::new();
        for _ in 0..self.plan.depth {
            tasks.spawn(self.clone().repeat(self.work(pool, remote)?));
        }
        self.is_over.store(false, Ordering::Relaxed);
        let start = Instant::now();
        // A task ends early only by failing.
        let failed = tokio::time::timeout(duration, tasks.join_next()).await.ok().flatten();
        self.is_over.store(true, Ordering::Relaxed);
        failed.transpose()?.transpose()?;
        let rounds: u64 = tasks.join_all().await.into_iter().sum::<Result<_>>()?;
        Ok((rounds * u64::from(self.plan.batch), start.elapsed()))
    }

    fn work(&self, pool: &BufferPool, remote: RemoteRegion) -> Result<Work> {
        let request = || {
            let mut buffer = pool.try_take()?;
            buffer.set_len(buffer.capacity())?;
            // Write to the buffer. The kernel maps all untouched pages to one page of zeros, which
            // would always be in the cache and flatter the result.
            buffer.fill(0x5a);
            Ok(match self.plan.operation {
                Operation::Send => Request::send(buffer),
                Operation::Write => Request::write(buffer, remote),
                Operation::Read => Request::read(buffer, remote),
                Operation::Atomic => Request::fetch_add(buffer, remote, 1),
            })
        };
        match self.plan.batch {
            1 => request().map(Work::from),
            batch => (0..batch).map(|_| request()).collect::<Result<Vec<_>>>().map(Work::from),
        }
    }

    async fn repeat(self: Arc<Self>, mut work: Work) -> Result<u64> {
        let (pair, mut rounds) = (self.end.pair(), 0);
        while rounds == 0 || !self.is_over.load(Ordering::Relaxed) {
            let start = self.plan.latency.then(Instant::now);
            work = pair.execute(work).await?.into_work();
            rounds += 1;
            let Some(start) = start else { continue };
            for _ in (0..self.plan.batch).filter(|_| self.plan.echoes()) {
                self.end.recv().await?.ok_or(GONE)?;
            }
            self.times().saturating_record(start.elapsed().as_nanos() as u64);
        }
        Ok(rounds)
    }
}

#[derive(Serialize)]
pub struct Report {
    #[serde(flatten)]
    plan: Plan,
    device: String,
    operations: u64,
    ns_per_op: f64,
    ops_per_s: f64,
    bytes_per_s: f64,
    #[serde(skip_serializing_if = "Option::is_none")]
    p50_us: Option<f64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    p99_us: Option<f64>,
}

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self {
            plan: Plan { operation, size, depth, batch, .. },
            device,
            ns_per_op,
            ops_per_s,
            ..
        } = self;
        writeln!(
            f,
            "{operation} of {size} bytes on {}, depth {depth}, batch {batch}",
            device.escape_debug()
        )?;
        write!(
            f,
            "{ns_per_op:.1} ns an operation, {ops_per_s:.0} a second, {:.1} MB/s",
            self.bytes_per_s / 1e6
        )?;
        let Some((p50, p99)) = self.p50_us.zip(self.p99_us) else { return Ok(()) };
        write!(f, "\nmedian {p50:.2} µs, 99th percentile {p99:.2} µs")
    }
}
