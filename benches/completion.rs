//! The completion path: 64-byte WRITEs as futures, in batches and in a pipeline, beside a bare
//! post-and-poll loop on the same device, and receives with and without their optional fields.
//! `RDMA_DEVICE` chooses the device, and `RDMA_SHARED_MEMORY` the embedded provider's link.

use std::hint::black_box;
use std::time::{Duration, Instant};

use criterion::{BenchmarkId, Criterion, Throughput};
use rdma_async::{
    Access, BufferPool, CompletionQueue, CompletionQueueOptions, Device, ExposedMemory, Fields,
    ProtectionDomain, QueuePair, QueuePairOptions, Request, Result, Wait, Work,
};

const SIZE: usize = 64;
const MAX_DEPTH: usize = 64;
const BURST: usize = 16;

struct Target {
    domain: ProtectionDomain,
    memory: ExposedMemory,
    pool: BufferPool,
}

impl Target {
    fn new() -> Result<Self> {
        let domain = ProtectionDomain::new(&Device::preferred()?)?;
        let memory = domain.expose(domain.allocate(SIZE)?, Access::WRITE)?;
        Ok(Self { pool: BufferPool::new(&domain, SIZE, MAX_DEPTH)?, memory, domain })
    }

    fn write(&self) -> Result<Request> {
        let mut buffer = self.pool.try_take()?;
        buffer.set_len(SIZE)?;
        Ok(Request::write(buffer, self.memory.remote()))
    }

    /// Each of `rounds` times, `depth` requests are posted singly, with no future and no runtime.
    fn bare(&self, depth: usize, rounds: u64) -> Result<Duration> {
        let (queue, _channel) = rdma_core::CompletionQueue::new(
            self.domain.device(),
            &CompletionQueueOptions::new().capacity(256).wait(Wait::Spin),
        )?;
        let make = || rdma_core::QueuePair::new(&self.domain, &queue, &QueuePairOptions::new());
        let (pair, peer) = (make()?, make()?);
        join(&pair, &peer)?;
        let (start, total) = (Instant::now(), rounds * depth as u64);
        (0..depth)
            .try_for_each(|_| Ok::<_, rdma_async::Error>(pair.try_submit(0, self.write()?)?))?;
        let mut done = 0;
        while done < total {
            let Some((_, result)) = queue.try_next() else { continue };
            let work = result?.into_work();
            done += 1;
            if done + depth as u64 <= total {
                pair.try_submit(0, work)?;
            }
        }
        Ok(start.elapsed())
    }

    /// `works` tasks each await their work `rounds` times.
    fn awaited(&self, works: Vec<Work>, rounds: u64) -> Result<Duration> {
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build();
        runtime.expect("a runtime").block_on(async {
            let make = || QueuePair::new(&self.domain, &QueuePairOptions::new());
            let (pair, peer) = (make()?, make()?);
            join(&pair, &peer)?;
            let start = Instant::now();
            let tasks = works.into_iter().map(|work| repeat(pair.clone(), work, rounds));
            let results = tasks.collect::<tokio::task::JoinSet<_>>().join_all().await;
            results.into_iter().collect::<Result<()>>().map(|()| start.elapsed())
        })
    }

    /// One pipeline keeps `depth` requests in flight, for `rounds` times as many in all.
    fn pipelined(&self, depth: usize, rounds: u64) -> Result<Duration> {
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build();
        runtime.expect("a runtime").block_on(async {
            let make = || QueuePair::new(&self.domain, &QueuePairOptions::new());
            let (pair, peer) = (make()?, make()?);
            join(&pair, &peer)?;
            let (mut pipeline, start) = (pair.pipeline(), Instant::now());
            for _ in 0..depth {
                pipeline.push(self.write()?)?;
            }
            let mut unpushed = (rounds - 1) * depth as u64;
            while let Some(result) = pipeline.next().await {
                let work = result?.into_work();
                if unpushed > 0 {
                    unpushed -= 1;
                    pipeline.push(work)?;
                }
            }
            Ok(start.elapsed())
        })
    }
}

/// The time that awaiting `rounds` bursts of receives takes, with those of `fields` that the device
/// has. Sending them is not timed.
#[tokio::main(flavor = "current_thread")]
async fn receives(domain: &ProtectionDomain, fields: Fields, rounds: u64) -> Result<Duration> {
    let queue = CompletionQueue::new(domain.device(), &CompletionQueueOptions::new().want(fields))?;
    let options = QueuePairOptions::new().receive_depth(BURST);
    let sender = QueuePair::new(domain, &options)?;
    let receiver = QueuePair::with_queue(domain, &queue, &options)?;
    join(&sender, &receiver)?;
    let buffers = || (0..BURST).map(|_| domain.allocate(SIZE)).collect::<Result<Vec<_>>>();
    receiver.post_recv_all(buffers()?)?;
    let mut burst = Work::from(Vec::from_iter(buffers()?.into_iter().map(Request::send)));
    let mut elapsed = Duration::ZERO;
    for _ in 0..rounds {
        burst = sender.execute(burst).await?.into_work();
        let start = Instant::now();
        for _ in 0..BURST {
            let completion = receiver.recv().await?;
            black_box((completion.cvlan(), completion.timestamp(), completion.wall_clock()));
            receiver.post_recv(completion.into_buffer().expect("a receive has a buffer"))?;
        }
        elapsed += start.elapsed();
    }
    Ok(elapsed)
}

async fn repeat(pair: QueuePair, mut work: Work, rounds: u64) -> Result<()> {
    for _ in 0..rounds {
        work = pair.execute(work).await?.into_work();
    }
    Ok(())
}

fn join(left: &rdma_core::QueuePair, right: &rdma_core::QueuePair) -> Result<()> {
    left.connect(&right.endpoint()?)?;
    right.connect(&left.endpoint()?)
}

fn main() -> Result<()> {
    let target = Target::new()?;
    let writes = |count| (0..count).map(|_| target.write().unwrap());
    let mut criterion = Criterion::default().configure_from_args();
    let place = match target.domain.device().name() {
        Device::SOFT => rdma_benches::local_link(),
        adapter => adapter,
    };
    let mut group = criterion.benchmark_group(format!("write, {place}"));
    for depth in [1, MAX_DEPTH] {
        group.throughput(Throughput::Elements(depth as u64));
        group.bench_function(BenchmarkId::new("bare", depth), |bencher| {
            bencher.iter_custom(|rounds| target.bare(depth, rounds).unwrap());
        });
        group.bench_function(BenchmarkId::new("futures", depth), |bencher| {
            let works = || writes(depth).map(Work::from).collect();
            bencher.iter_custom(|rounds| target.awaited(works(), rounds).unwrap());
        });
    }
    group.bench_function(BenchmarkId::new("batch", MAX_DEPTH), |bencher| {
        let batch = || vec![Vec::from_iter(writes(MAX_DEPTH)).into()];
        bencher.iter_custom(|rounds| target.awaited(batch(), rounds).unwrap());
    });
    group.bench_function(BenchmarkId::new("pipeline", MAX_DEPTH), |bencher| {
        bencher.iter_custom(|rounds| target.pipelined(MAX_DEPTH, rounds).unwrap());
    });
    group.finish();
    let mut group = criterion.benchmark_group(format!("receive, {place}"));
    group.throughput(Throughput::Elements(BURST as u64));
    for (name, fields) in [
        ("no fields", Fields::empty()),
        ("cvlan and timestamp", Fields::CVLAN | Fields::TIMESTAMP),
        ("every field", Fields::all()),
    ] {
        group.bench_function(name, |bencher| {
            bencher.iter_custom(|rounds| receives(&target.domain, fields, rounds).unwrap());
        });
    }
    group.finish();
    criterion.final_summary();
    Ok(())
}
