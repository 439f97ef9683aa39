//! Transfers that end with a notice, span many regions, are resumed, or are used as they arrive.

use std::sync::Arc;

use futures::{FutureExt, StreamExt, TryStreamExt};
use rdma_async::{
    Access, Connection, Error, ErrorKind, Listener, Page, QueuePairOptions, Transfer, Wait,
    WriteCounter,
};
use rdma_tests::*;

const PAGE: usize = 1024;

/// A writer's connection, and the target's end of it, which feeds `counter`.
async fn link(listener: &Listener, counter: &WriteCounter) -> (Arc<Connection>, Connection) {
    let options = options().send_depth(8);
    let writer = Connection::connect_with(listener.local_addr(), &options).await.unwrap();
    let mut target = listener.accept().await.unwrap();
    target.count_writes(counter).unwrap();
    (Arc::new(writer), target)
}

#[test]
fn each_resumed_transfer_gives_one_notice_with_every_page_in_place() {
    // This many pages take several polls, so that most cuts come before the end.
    const PAGES: usize = 72;
    const PAGE: usize = 64;
    run(async {
        let (listener, counter) = (listener(&options()).await, WriteCounter::new());
        let mut links = vec![link(&listener, &counter).await, link(&listener, &counter).await];
        let domain = links[0].0.domain().clone();
        let source = domain.register(vec![0; PAGES * PAGE]).unwrap();
        let target = domain.expose(vec![0; PAGES * PAGE], Access::WRITE).unwrap();
        let pages = (0..PAGES).map(|index| Page::new(index * PAGE, (index * PAGE) as u64, PAGE));
        let (mut random, mut round, mut resumed, mut most_polls) =
            (fastrand::Rng::with_seed(1), 0, 0, 0);
        while resumed < scaled(1000) {
            round += 1;
            let data = pattern(round, PAGES * PAGE);
            source.with_bytes_mut(.., |bytes| bytes.copy_from_slice(&data)).unwrap();
            let writers = Vec::from_iter(links.iter().map(|link| link.0.clone()));
            let (cut, fatal_poll) = (random.usize(..2), random.usize(1..most_polls.max(2)));
            let write = async {
                let transfer = Transfer::write(&source, target.remote()).pages(pages.clone());
                let mut running = transfer.with_notice(&round.to_be_bytes()).over(&writers);
                // The link is cut after a random number of the transfer's own wake-ups.
                let mut polls = 0;
                let result = std::future::poll_fn(|cx| {
                    let polled = running.poll_unpin(cx);
                    polls += 1;
                    most_polls = most_polls.max(polls);
                    if polls == fatal_poll && polled.is_pending() {
                        writers[cut].queue_pair().fail(Error::new(ErrorKind::PeerLost, "cut"));
                    }
                    polled
                });
                let Err(failure) = result.await else { return };
                assert_eq!(failure.failed_connection(), Some(cut));
                failure.resume().over([&writers[1 - cut]]).await.unwrap();
                resumed += 1;
            };
            let check = async {
                assert_eq!(counter.notice().await.unwrap(), round.to_be_bytes());
                let mut landed = vec![0; data.len()];
                target.read_at(0, &mut landed).unwrap();
                assert!(landed == data, "round {round}");
            };
            tokio::join!(write, check);
            if writers[cut].queue_pair().error().is_some() {
                let (writer, old) =
                    std::mem::replace(&mut links[cut], link(&listener, &counter).await);
                // The target takes all that arrived on the old link, a first notice included.
                drop((writer, writers));
                assert!(!matches!(old.recv().await, Ok(Some(_))));
            }
        }
        drop(links);
        assert_fails(counter.notice().await, ErrorKind::Disconnected, &[]);
    });
}

#[test]
fn a_notice_that_arrives_again_on_a_slower_link_is_dropped() {
    run(async {
        let (listener, counter) =
            (listener(&options().receive_depth(1)).await, WriteCounter::new());
        let [(slow, slow_target), (fast, _fast_target)] =
            [link(&listener, &counter).await, link(&listener, &counter).await];
        // These fill the target's queue, the task that feeds it and its one receive, so a notice has to wait.
        for _ in 0..3 {
            slow.send_slice(b"unread").await.unwrap();
        }
        let source = slow.domain().register(vec![7; 8]).unwrap();
        let target = slow.domain().expose(vec![0; 8], Access::WRITE).unwrap();
        let mut first =
            Transfer::write(&source, target.remote()).with_notice(b"once").over([&slow]);
        // The notice is posted by the poll after the one that finishes the data, if not by that one.
        while !first.progress().remaining().is_empty() {
            assert!(futures::poll!(&mut first).is_pending());
            tokio::task::yield_now().await;
        }
        assert!(futures::poll!(&mut first).is_pending());
        first.progress().resume().over([&fast]).await.unwrap();
        assert_eq!(counter.notice().await.unwrap(), b"once");

        let read_all = async { while *message(&slow_target).await != *b"last" {} };
        let send_last = async {
            first.await.unwrap();
            slow.send_slice(b"last").await.unwrap();
        };
        tokio::join!(read_all, send_last);
        assert!(counter.notice().now_or_never().is_none());
    });
}

#[test]
fn ten_thousand_pages_over_eighty_regions_are_one_transfer_with_one_notice() {
    const REGIONS: usize = 80;
    const PAGES: usize = 125;
    const LEN: usize = 16;
    run(async {
        let (listener, counter) = (listener(&options()).await, WriteCounter::new());
        let (writer, target) = link(&listener, &counter).await;
        let domain = writer.domain();
        let sources = Vec::from_iter(
            (0..REGIONS).map(|it| domain.register(pattern(it, PAGES * LEN)).unwrap()),
        );
        let targets =
            [(); REGIONS].map(|()| domain.expose(vec![0; PAGES * LEN], Access::WRITE).unwrap());
        let joined = |bad_page: usize| {
            let part = |region: usize| {
                let len =
                    move |index| if region * PAGES + index == bad_page { 1 << 20 } else { LEN };
                let page = move |index| {
                    Page::new(index * LEN, ((PAGES - 1 - index) * LEN) as u64, len(index))
                };
                Transfer::write(&sources[region], targets[region].remote())
                    .pages((0..PAGES).map(page))
            };
            (1..REGIONS).map(part).fold(part(0), Transfer::and).with_notice(b"all")
        };
        assert_fails(joined(9876).over([&writer]).await, ErrorKind::InvalidInput, &["page 9876:"]);
        assert_eq!(writer.counters().operations(), 0);

        joined(usize::MAX).over([&writer]).await.unwrap();
        writer.send_slice(b"a message").await.unwrap();
        assert_eq!(*message(&target).await, *b"a message");
        assert_eq!(counter.notice().await.unwrap(), b"all");
        assert!(counter.notice().now_or_never().is_none());
        for (region, target) in targets.into_iter().enumerate() {
            assert!(
                target
                    .revoke()
                    .unwrap()
                    .chunks(LEN)
                    .rev()
                    .eq(pattern(region, PAGES * LEN).chunks(LEN))
            );
        }
    });
}

#[test]
fn by_hand_a_page_is_usable_as_soon_as_it_has_been_read() {
    const PAGES: usize = 200;
    run(async {
        let (near, _far) = queue_pairs(&QueuePairOptions::new().send_depth(4), Wait::Sleep);
        let data = pattern(5, PAGES * PAGE);
        let source = near.domain().expose(data.clone(), Access::READ).unwrap();
        let memory = near.domain().register(vec![0; data.len()]).unwrap();
        let range = |index: usize| index * PAGE..(index + 1) * PAGE;
        let pages = (0..PAGES).map(|index| Page::new(index * PAGE, (index * PAGE) as u64, PAGE));
        let mut transfer = Transfer::read(&memory, source.remote()).pages(pages).over([&near]);
        let mut seen = Vec::new();
        // A new stream goes on where the last one was dropped.
        while let Some(index) = transfer.finished_pages().try_next().await.unwrap() {
            assert!(
                memory.with_bytes_mut(range(index), |page| *page == data[range(index)]).unwrap()
            );
            if seen.is_empty() {
                assert_fails(
                    memory.with_bytes(range(PAGES - 1), |_| ()),
                    ErrorKind::WouldBlock,
                    &[],
                );
            }
            seen.push(index);
        }
        // The pages may finish in any order.
        seen.sort_unstable();
        assert!(seen.into_iter().eq(0..PAGES));
        drop(transfer);
        assert!(memory.release().await.unwrap() == data);
    });
}

#[test]
fn by_hand_a_transfer_that_cannot_run_or_be_resumed_says_why() {
    run(async {
        let (near, _far) = queue_pairs(&QueuePairOptions::new(), Wait::Sleep);
        let target = near.domain().expose(vec![0; 8], Access::WRITE).unwrap();
        let memory = near.domain().register(vec![0; 8]).unwrap();
        let (write, invalid) =
            (|| Transfer::write(&memory, target.remote()), ErrorKind::InvalidInput);
        assert_fails(write().with_notice(&[0; 241]).over([&near]).await, invalid, &["240 bytes"]);
        assert_fails(
            write().and(write().with_notice(&[])).over([&near]).await,
            invalid,
            &["one notice"],
        );
        let overlapping = write().and(Transfer::read(&memory, target.remote())).over([&near]);
        assert_fails(overlapping.await, ErrorKind::WouldBlock, &["page 1:", "reads"]);

        near.fail(Error::new(ErrorKind::PeerLost, "cut"));
        let counted = write().with_immediate_per_page(1).over([&near]).await.unwrap_err();
        assert_fails(counted.resume().over([&near]).await, invalid, &["with_notice"]);
        let items: Vec<_> = write().over([&near]).finished_pages().collect().await;
        let [Err(failure)] = &items[..] else { panic!("{items:?}") };
        memory.release().await.unwrap();
        assert_fails(failure.resume().over([&near]).await, invalid, &["released"]);
    });
}
