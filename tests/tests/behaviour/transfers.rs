//! Bulk transfers: whole, scattered, striped, failed and cancelled.

use std::pin::pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use futures::FutureExt;
use futures::future::try_join_all;
use rdma_async::{
    Access, Connection, Error, ErrorKind, ExposedMemory, LocalMemory, Page, ProtectionDomain,
    QueuePairOptions, RemoteRegion, RunningTransfer, Transfer, Wait, WriteCounter,
};
use rdma_tests::*;
use tokio::time::timeout;

const PAGE: usize = 4096;

fn both_ways() -> Access {
    Access::READ | Access::WRITE
}

/// Pairs local pages with remote ones, both in a random order.
fn shuffled(count: usize, len: usize) -> Vec<Page> {
    let [local, remote] = [1, 2].map(|seed| {
        let mut offsets: Vec<_> = (0..count).map(|index| index * len).collect();
        fastrand::Rng::with_seed(seed).shuffle(&mut offsets);
        offsets
    });
    local.into_iter().zip(remote).map(|(l, r)| Page::new(l, r as u64, len)).collect()
}

fn has_landed(page: &Page, local: &[u8], remote: &[u8]) -> bool {
    local[page.local()..][..page.len()] == remote[page.remote() as usize..][..page.len()]
}

#[test]
fn a_large_block_goes_there_and_back() {
    const LEN: usize = (5 << 20) + 4321;
    let server = async |connection: Connection| {
        let target = connection.domain().expose(vec![0; LEN + 2], both_ways()).unwrap();
        connection.send_slice(&target.remote().to_bytes()).await.unwrap();
        let notice = connection.recv_completion().await.unwrap().unwrap();
        assert_eq!((notice.immediate(), notice.byte_len()), (Some(9), 0));
        let mut landed = vec![0; LEN + 2];
        target.read_at(0, &mut landed).unwrap();
        assert!(landed == [&[0], &*pattern(1, LEN), &[0]].concat());
        assert!(connection.recv().await.unwrap().is_none());
    };
    let client = async |connection: Connection| {
        let remote = region(&connection).await.slice(1, LEN as u64).unwrap();
        let memory = connection.domain().register(pattern(1, LEN)).unwrap();
        Transfer::write(&memory, remote).with_immediate(9).over([&connection]).await.unwrap();
        memory.with_bytes_mut(.., |bytes| bytes.fill(0)).unwrap();
        Transfer::read(&memory, remote).over([&connection]).await.unwrap();
        assert!(memory.release().await.unwrap() == pattern(1, LEN));
        connection.close().await.unwrap();
    };
    two_ended(&options(), server, client);
}

#[test]
fn ten_thousand_scattered_pages_land_over_two_connections() {
    const COUNT: usize = 10_000;
    let len = scaled(PAGE);
    let (pages, data) = (shuffled(COUNT, len), pattern(3, COUNT * len));
    on_both_runtimes(async || {
        let (counter, options) = (WriteCounter::new(), options().receive_depth(128));
        let (left, mut far_left) = connections(&options).await;
        let (right, mut far_right) = connections(&options).await;
        far_left.count_writes(&counter).unwrap();
        far_right.count_writes(&counter).unwrap();
        let source = left.domain().register(data.clone()).unwrap();
        for (per_page, count) in [(true, COUNT as u64), (false, 2)] {
            let target = far_left.domain().expose(vec![0; data.len()], Access::WRITE).unwrap();
            let transfer = Transfer::write(&source, target.remote()).pages(pages.clone());
            let notify =
                if per_page { Transfer::with_immediate_per_page } else { Transfer::with_immediate };
            let writing = notify(transfer, 7).over([&left, &right]);
            // The target looks as soon as its counter says so, whether or not the writer knows.
            let (written, landed) = tokio::join!(writing, async {
                counter.wait(7, count).await.unwrap();
                let mut landed = vec![0; data.len()];
                target.read_at(0, &mut landed).unwrap();
                landed
            });
            written.unwrap();
            assert!(pages.iter().all(|page| has_landed(page, &data, &landed)));
            assert_eq!(counter.take(7), 0);
        }
        let shares = [&left, &right].map(|connection| connection.counters().bytes());
        assert!(!shares.contains(&0) && shares[0] + shares[1] == 2 * data.len() as u64);
    });
}

#[test]
fn pages_of_any_size_are_read_over_the_smallest_queues() {
    run(async {
        let (near, far) = queue_pairs(&QueuePairOptions::new().send_depth(1), Wait::Sleep);
        let data = pattern(4, 1 << 20);
        let source = far.domain().expose(data.clone(), Access::READ).unwrap();
        let memory = near.domain().register(vec![0; 1 << 20]).unwrap();
        let pages = [(0, 9, 1), (1, 9, 0), (2, 5, 600_000), (700_000, 1 << 19, 4097)];
        let pages = pages.map(|(local, remote, len)| Page::new(local, remote, len));
        Transfer::read(&memory, source.remote()).pages(pages).over([&near, &far]).await.unwrap();
        Transfer::read(&memory, source.remote()).pages([]).over([&near]).await.unwrap();
        let mut expected = vec![0; 1 << 20];
        for page in pages {
            let bytes = &data[page.remote() as usize..][..page.len()];
            expected[page.local()..][..page.len()].copy_from_slice(bytes);
        }
        assert!(memory.release().await.unwrap() == expected);
    });
}

#[test]
fn tasks_share_one_memory_and_one_connection() {
    on_both_runtimes(async || {
        let (near, far) = connections(&options().send_depth(8)).await;
        let (data, pages) = (pattern(5, 256 * 512), shuffled(256, 512));
        let source = far.domain().expose(data.clone(), Access::READ).unwrap();
        let shared = Arc::new((near.domain().register(vec![0; data.len()]).unwrap(), near));
        let tasks = pages.chunks(32).map(|pages| {
            let (shared, pages, remote) = (shared.clone(), pages.to_vec(), source.remote());
            tokio::spawn(async move {
                Transfer::read(&shared.0, remote).pages(pages).over([&shared.1]).await.unwrap();
            })
        });
        try_join_all(tasks).await.unwrap();
        let check = |local: &[u8]| pages.iter().all(|page| has_landed(page, local, &data));
        assert!(shared.0.with_bytes(.., check).unwrap());
    });
}

#[test]
fn a_failed_transfer_says_what_is_done_and_can_be_finished() {
    on_both_runtimes(async || {
        let ((near, far), data) = (connections(&options()).await, pattern(6, 100 * 512));
        let target = far.domain().expose(vec![0; data.len()], Access::WRITE).unwrap();
        let source = near.domain().register(data.clone()).unwrap();
        // The region claims more than is exposed, so the peer refuses a page inside a batch.
        let (real, good) = (target.remote(), shuffled(100, 512));
        let overstated = RemoteRegion::new(real.address(), real.len() * 2, real.key());
        let mut pages = good.clone();
        pages.insert(70, Page::new(0, real.len(), 512));

        let transfer = Transfer::write(&source, overstated).pages(pages.clone());
        let failure = transfer.over([&near]).await.unwrap_err();
        assert_eq!(failure.kind(), ErrorKind::RemoteAccess, "{failure}");
        let progress = failure.into_inner().unwrap();
        assert_eq!((progress.done(), progress.remaining()), pages.split_at(70));

        let (second, _far) = connections(&options()).await;
        let rest = Transfer::write(&source, real).pages(progress.remaining()[1..].to_vec());
        rest.over([&second]).await.unwrap();
        let landed = target.revoke().unwrap();
        assert!(good.iter().all(|page| has_landed(page, &data, &landed)));
    });
}

/// A target that takes no receive, so that writes with immediate data stop after the first eight.
struct Stalled {
    near: Connection,
    far: Connection,
    target: ExposedMemory<Vec<u8>>,
    pages: Vec<Page>,
}

impl Stalled {
    const LEN: usize = 1000 * 64;

    async fn new() -> Self {
        let (near, far) = connections(&options()).await;
        let target = far.domain().expose(vec![0; Self::LEN], Access::WRITE).unwrap();
        Self { near, far, target, pages: shuffled(1000, 64) }
    }

    fn transfer<'a, T: rdma_async::Storage>(&self, source: &'a LocalMemory<T>) -> Transfer<'a> {
        let transfer = Transfer::write(source, self.target.remote());
        transfer.pages(self.pages.clone()).with_immediate_per_page(1)
    }
}

async fn time_out(transfer: &mut RunningTransfer<'_>) {
    assert!(timeout(Duration::from_millis(30), transfer).await.is_err());
}

#[test]
fn a_dead_connection_fails_a_striped_transfer_and_what_is_done_has_landed() {
    on_both_runtimes(async || {
        let (stalled, (healthy, mut far)) = (Stalled::new().await, connections(&options()).await);
        let (counter, data) = (WriteCounter::new(), pattern(7, Stalled::LEN));
        far.count_writes(&counter).unwrap();
        let source = healthy.domain().register(data.clone()).unwrap();
        let transfer = stalled.transfer(&source).over([&stalled.near, &healthy]);
        let (result, ()) = tokio::join!(transfer, async {
            counter.wait(1, 500).await.unwrap();
            stalled.near.queue_pair().fail(Error::new(ErrorKind::Other, "given up"));
        });
        let failure = result.unwrap_err();
        assert_eq!(failure.to_string(), "given up");
        let (progress, landed) = (failure.into_inner().unwrap(), stalled.target.revoke().unwrap());
        assert!((500..1000).contains(&progress.done().len()));
        assert_eq!(progress.done().len() + progress.remaining().len(), 1000);
        assert!(progress.done().iter().all(|page| has_landed(page, &data, &landed)));
        source.with_bytes_mut(.., |_| ()).unwrap();
    });
}

#[test]
fn a_timed_out_transfer_holds_its_pages_until_the_device_lets_go() {
    on_both_runtimes(async || {
        for abort in [false, true] {
            let mut stalled = Stalled::new().await;
            let source = stalled.near.domain().register(pattern(8, Stalled::LEN)).unwrap();
            let mut transfer = stalled.transfer(&source).over([&stalled.near]);
            time_out(&mut transfer).await;
            assert_eq!(transfer.progress().remaining(), stalled.pages);
            drop(transfer);
            assert_fails(source.with_bytes_mut(.., |_| ()), ErrorKind::WouldBlock, &["settled"]);

            let (mut settled, counter) = (Box::pin(source.settled()), WriteCounter::new());
            assert!(timeout(Duration::from_millis(30), &mut settled).await.is_err());
            if abort {
                drop(stalled.near);
            } else {
                stalled.far.count_writes(&counter).unwrap();
                counter.wait(1, 64).await.unwrap();
            }
            settled.await.unwrap();
            assert!(source.release().await.unwrap() == pattern(8, Stalled::LEN));
            assert_eq!(counter.take(1), 0, "only one send queue's worth was posted");
        }
    });
}

/// Storage that says when it has been dropped.
struct Telltale(Vec<u8>, Option<tokio::sync::oneshot::Sender<()>>);

impl AsMut<[u8]> for Telltale {
    fn as_mut(&mut self) -> &mut [u8] {
        &mut self.0
    }
}

impl Drop for Telltale {
    fn drop(&mut self) {
        self.1.take().unwrap().send(()).unwrap();
    }
}

#[test]
fn dropped_memory_outlives_its_posted_requests() {
    on_both_runtimes(async || {
        let (stalled, (sender, mut dropped)) =
            (Stalled::new().await, tokio::sync::oneshot::channel());
        let storage = Telltale(vec![1; Stalled::LEN], Some(sender));
        let source = stalled.near.domain().register(storage).unwrap();
        time_out(&mut stalled.transfer(&source).over([&stalled.near])).await;
        drop(source);
        assert!(dropped.try_recv().is_err());
        drop(stalled.near);
        dropped.await.unwrap();
    });
}

#[test]
fn a_forgotten_transfer_never_gives_its_memory_back() {
    run(async {
        let stalled = Stalled::new().await;
        let source = stalled.near.domain().register(vec![1; Stalled::LEN]).unwrap();
        let mut transfer = stalled.transfer(&source).over([&stalled.near]);
        time_out(&mut transfer).await;
        std::mem::forget(transfer);
        assert_fails(source.release().await, ErrorKind::WouldBlock, &["leaked"]);
    });
}

#[test]
fn losing_the_driver_answers_whoever_waits_for_the_memory() {
    let home = runtime();
    let (near, far) = home.block_on(async { queue_pairs(&QueuePairOptions::new(), Wait::Sleep) });
    let target = far.domain().expose(vec![0], Access::WRITE).unwrap();
    let source = near.domain().register(vec![1]).unwrap();
    // With no receive posted, this write never completes.
    let transfer = Transfer::write(&source, target.remote()).with_immediate_per_page(1);
    home.block_on(time_out(&mut transfer.over([&near])));
    run(async {
        let (released, ()) =
            tokio::join!(biased; source.release(), async { home.shutdown_background() });
        let failure = released.unwrap_err();
        assert_eq!(failure.kind(), ErrorKind::Shutdown, "{failure}");
        drop(near);
        assert_eq!(failure.into_inner().unwrap().release().await.unwrap(), [1]);
    });
}

#[test]
fn a_loop_of_short_transfers_lets_other_tasks_run() {
    run(async {
        let (near, far) = queue_pairs(&QueuePairOptions::new(), Wait::Spin);
        let target = far.domain().expose(vec![0], Access::WRITE).unwrap();
        let (source, has_run) =
            (near.domain().register(vec![1]).unwrap(), Arc::new(AtomicBool::new(false)));
        let flag = has_run.clone();
        tokio::spawn(async move { flag.store(true, Ordering::Relaxed) });
        let mut transfer = pin!(Transfer::write(&source, target.remote()).pages([]).over([&near]));
        assert!((&mut transfer).now_or_never().is_none());
        transfer.await.unwrap();
        while !has_run.load(Ordering::Relaxed) {
            Transfer::write(&source, target.remote()).over([&near]).await.unwrap();
        }
    });
}

#[test]
fn a_mistake_is_refused_before_any_byte_moves() {
    run(async {
        let (near, far) = connections(&options()).await;
        let target = far.domain().expose(vec![0; 100], both_ways()).unwrap();
        let (remote, memory) = (target.remote(), near.domain().register(vec![1; 200]).unwrap());
        let apart = ProtectionDomain::new(&device()).unwrap().register(vec![1]).unwrap();
        let first = Page::new(0, 0, 10);
        let write = |page| Transfer::write(&memory, remote).pages([first, page]);
        let read = |page| Transfer::read(&memory, remote).pages([first, page]);
        for (transfer, words) in [
            (Transfer::write(&memory, remote), "remote region of 100"),
            (write(Page::new(0, u64::MAX, 2)), "remote region of 100"),
            (write(Page::new(191, 0, 10)), "memory of 200"),
            (write(Page::new(usize::MAX, 0, 10)), "memory of 200"),
            (write(Page::new(0, 0, usize::MAX)).with_immediate_per_page(1), "8 MiB"),
            (read(Page::new(9, 50, 10)), "local offset 9"),
            (read(Page::new(10, 0, 10)).with_immediate(1), "read cannot carry"),
            (Transfer::write(&apart, remote), "protection domain"),
        ] {
            assert_fails(transfer.over([&near]).await, ErrorKind::InvalidInput, &[words]);
        }
        let nowhere = write(first).over(None::<&Connection>).await;
        assert_fails(nowhere, ErrorKind::InvalidInput, &["one connection"]);
        near.send_slice(b"still works").await.unwrap();
        assert_eq!(target.revoke().unwrap(), [0; 100]);
    });
}
