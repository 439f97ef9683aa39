//! Dropping a channel or a queue pair loses no message that the peer was told had arrived.

use futures::FutureExt;
use rdma_core::*;
use rdma_tests::assert_fails;

use crate::fixture::{Habit, Host, Waiting, connect, eventually, finish, options, while_draining};

const MESSAGES: usize = 300;

/// A queue pair of `host` that has acknowledged messages which nobody has polled for, and its peer.
fn with_backlog(host: &Host) -> (QueuePair, QueuePair) {
    let (far, _channel) = Host::new(host.domain.device().name());
    let (pair, peer) = connect(host.pair(MESSAGES), far.pair(MESSAGES));
    let pool = BufferPool::new(&host.domain, 8, MESSAGES).unwrap();
    (0..MESSAGES).for_each(|_| pair.post_recv(pool.try_take().unwrap()).unwrap());
    let sends = Vec::from_iter((0..MESSAGES).map(|_| Request::send(Buffers::default())));
    finish(peer.execute(sends)).unwrap();
    (pair, peer)
}

fn assert_all_arrive_before_the_shutdown(pair: &QueuePair) {
    assert_eq!(std::iter::from_fn(|| finish(pair.recv()).ok()).count(), MESSAGES);
    assert_fails(finish(pair.recv()), ErrorKind::Shutdown, &[]);
}

#[test]
fn dropping_the_channel_delivers_all_that_was_acknowledged() {
    let (host, channel) = Host::new(Device::SOFT);
    let (pair, _peer) = with_backlog(&host);
    drop(channel);
    assert_all_arrive_before_the_shutdown(&pair);
}

#[test]
#[ignore = "needs the double"]
fn dropping_the_channel_while_another_thread_drains_delivers_all_that_was_acknowledged() {
    let (host, channel) = Host::new("double_eth");
    let (pair, _peer) = with_backlog(&host);
    let mut first = None;
    while_draining(
        || assert!(host.queue.try_next().is_none()),
        || {
            drop(channel);
            first = Some(Waiting::new(pair.recv()));
        },
    );
    first.unwrap().answer().unwrap();
    assert_eq!(std::iter::from_fn(|| finish(pair.recv()).ok()).count(), MESSAGES - 1);
}

fn shared_receives(host: &Host) -> SharedReceiveQueue {
    let shared = SharedReceiveQueue::new(&host.domain, &host.queue, &options(1)).unwrap();
    shared.post_recv(host.buffer()).unwrap();
    shared
}

#[test]
#[ignore = "needs the double"]
fn a_queue_pair_that_is_dropped_while_another_thread_drains_keeps_its_shared_receives() {
    let (host, _channel) = Host::new("double_eth");
    let shared = shared_receives(&host);
    let (pair, peer) = connect(shared.queue_pair(&options(1)).unwrap(), host.pair(1));
    while_draining(
        || assert!(peer.recv().now_or_never().is_none()),
        || {
            peer.try_submit(1, Request::send(host.buffer())).unwrap();
            drop(pair);
        },
    );
    assert_eq!(finish(shared.recv()).unwrap().byte_len(), 8);
    assert_eq!(shared.receive_room(), 1);
}

#[test]
#[ignore = "needs the double"]
fn a_shared_receive_that_is_flushed_late_comes_back() {
    let (host, _channel) = Host::new("double_eth");
    let shared = shared_receives(&host);
    let (pair, _peer) = connect(shared.queue_pair(&options(1)).unwrap(), host.pair(1));
    Habit::FlushLate.during(|| drop(pair));
    assert!(finish(shared.recv()).unwrap_err().into_inner().is_some());
    assert_eq!(shared.receive_room(), 1);
    // The queue pair is destroyed after that, which frees its room.
    eventually(|| (host.queue.room() == 4096 - 1 - 2).then_some(()));
}

#[test]
#[ignore = "needs the double"]
fn a_tagged_receive_that_was_acknowledged_survives_its_queue_pair() {
    let (host, _channel) = Host::new("double_eth");
    let (pair, peer) = connect(host.pair(1), host.pair(1));
    pair.submit_recv(1, host.buffer()).unwrap();
    peer.try_submit(2, Request::send(host.buffer())).unwrap();
    drop(pair);
    let (tag, received) = host.queue.try_next().unwrap();
    assert_eq!((tag, received.unwrap().byte_len()), (1, 8));
}
