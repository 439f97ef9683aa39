//! The steady state allocates nothing, on any thread. Alone in its process, since the count is.

use std::alloc::{GlobalAlloc, Layout, System};
use std::sync::atomic::{AtomicUsize, Ordering};

use rdma_async::{Access, BufferPool, Request, Wait, Work};
use rdma_tests::*;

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

#[test]
fn messages_reads_writes_and_batches_allocate_nothing() {
    for wait in [Wait::Sleep, Wait::default(), Wait::Spin] {
        run(async {
            let (client, server) = connections(&options().wait(wait).keep_alive(None)).await;
            tokio::spawn(echo(server));
            let (pair, domain) = (client.queue_pair(), client.domain());
            let memory = domain
                .expose(domain.allocate(8000).unwrap(), Access::READ | Access::WRITE)
                .unwrap();
            let (pool, remote) = (BufferPool::new(domain, 8000, 16).unwrap(), memory.remote());
            let buffer = || {
                let mut buffer = pool.try_take().unwrap();
                buffer.set_len(8000).unwrap();
                buffer
            };
            let batch: Vec<_> = (0..8).map(|_| Request::write(buffer(), remote)).collect();
            let mut batch = Some(Work::from(batch));
            let mut rounds = async |count| {
                let before = ALLOCATIONS.load(Ordering::Relaxed);
                for _ in 0..count {
                    client.send_slice(&[1; 64]).await.unwrap();
                    client.send(message(&client).await).await.unwrap();
                    message(&client).await;
                    tokio::try_join!(pair.write(buffer(), remote), pair.read(buffer(), remote))
                        .unwrap();
                    batch = Some(pair.execute(batch.take().unwrap()).await.unwrap().into_work());
                }
                ALLOCATIONS.load(Ordering::Relaxed) - before
            };
            assert!(rounds(scaled(1000)).await > 0, "the first buffer of a pool is counted");
            assert_eq!(rounds(scaled(3000)).await, 0, "{wait:?}");
            client.close().await.unwrap();
        });
    }
}
