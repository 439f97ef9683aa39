//! Awaited 64-byte WRITEs on the double: a fixed number, from one task for each queue pair.

use std::alloc::{GlobalAlloc, Layout, System};
use std::sync::Barrier;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::{Duration, Instant};

use rdma_async::{
    Access, CompletionQueue, CompletionQueueOptions, Device, ProtectionDomain, QueuePair,
    QueuePairOptions, Request, Result, Work,
};

const SIZE: usize = 64;

#[derive(clap::Args)]
pub struct Arguments {
    /// For each thread
    #[arg(long)]
    count: usize,
    #[arg(long, default_value_t = 1)]
    batch: usize,
    /// On each thread's completion queue
    #[arg(long, default_value_t = 1)]
    pairs: usize,
    #[arg(long, default_value_t = 1)]
    threads: usize,
}

struct Counting;

static ALLOCATIONS: AtomicUsize = AtomicUsize::new(0);

#[global_allocator]
static ALLOCATOR: Counting = Counting;

// SAFETY: every call goes to the system's allocator unchanged.
#[allow(unsafe_code)]
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        ALLOCATIONS.fetch_add(1, Ordering::Relaxed);
        // SAFETY: the caller's promise is passed on.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, memory: *mut u8, layout: Layout) {
        // SAFETY: the caller's promise is passed on.
        unsafe { System.dealloc(memory, layout) }
    }
}

pub fn run(arguments: &Arguments) -> Result<()> {
    let ready = Barrier::new(arguments.threads);
    let thread = || {
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build();
        runtime.expect("a runtime").block_on(measure(arguments, &ready))
    };
    let times = std::thread::scope(|scope| {
        let threads: Vec<_> = (0..arguments.threads).map(|_| scope.spawn(thread)).collect();
        threads
            .into_iter()
            .map(|thread| thread.join().expect("no panic"))
            .collect::<Result<Vec<_>>>()
    })?;
    let longest = times.into_iter().max().unwrap_or_default();
    let each = longest.as_nanos() as f64 / (arguments.count * arguments.threads) as f64;
    let allocations = ALLOCATIONS.load(Ordering::Relaxed);
    println!("{}", serde_json::json!({ "ns_per_op": each, "allocations": allocations }));
    Ok(())
}

async fn measure(
    &Arguments { count, batch, pairs, .. }: &Arguments,
    ready: &Barrier,
) -> Result<Duration> {
    let device = Device::open("double_ib")?;
    let (domain, sizes) = (ProtectionDomain::new(&device)?, QueuePairOptions::new());
    let queue = CompletionQueue::new(
        &device,
        &CompletionQueueOptions::new().capacity(2 * pairs * sizes.room()),
    )?;
    let memory = domain.expose(domain.allocate(SIZE)?, Access::WRITE)?;
    let write = |_| Ok(Request::write(domain.allocate(SIZE)?, memory.remote()));
    let (mut tasks, mut peers) = (tokio::task::JoinSet::new(), Vec::new());
    for _ in 0..pairs {
        let make = || QueuePair::with_queue(&domain, &queue, &sizes);
        let (pair, peer) = (make()?, peers.push_mut(make()?));
        pair.connect(&peer.endpoint()?)?;
        peer.connect(&pair.endpoint()?)?;
        let mut work: Work = match batch {
            1 => write(0)?.into(),
            _ => (0..batch).map(write).collect::<Result<Vec<_>>>()?.into(),
        };
        tasks.spawn(async move {
            for _ in 0..count / batch / pairs {
                work = pair.execute(work).await?.into_work();
            }
            Ok((pair, work))
        });
    }
    ready.wait();
    let start = Instant::now();
    let _kept = tasks.join_all().await.into_iter().collect::<Result<Vec<_>>>()?;
    Ok(start.elapsed())
}
