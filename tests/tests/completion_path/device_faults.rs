//! Fatal events, failed polls and repeated completions, which only the double can produce.

use futures::FutureExt;
use rdma_core::*;
use rdma_tests::assert_fails;

use crate::fixture::{
    Habit, Host, Waiting, connect, eventually, fail_polls_after, finish, options,
    raise_device_event, raise_queue_event,
};

// These are values of `enum ibv_event_type`.
const CQ_ERR: i32 = 0;
const QP_FATAL: i32 = 1;
const DEVICE_FATAL: i32 = 8;
const SRQ_ERR: i32 = 14;

#[test]
#[ignore = "needs the double"]
fn a_failed_completion_queue_answers_its_own_waiters_only() {
    let ((healthy, _channel), (host, mut channel)) =
        (Host::new("double_eth"), Host::new("double_eth"));
    let (pair, _peer) = host.stalled_pair();
    let sender = Waiting::new(pair.execute(Request::send(host.buffer())));
    let (receiver, tagged) = (Waiting::new(pair.recv()), Waiting::new(host.queue.next()));
    raise_queue_event(CQ_ERR, 0);
    assert_fails(sender.answer(), ErrorKind::DeviceLost, &["completion queue", "double_eth"]);
    assert_fails(receiver.answer(), ErrorKind::DeviceLost, &[]);
    assert!(tagged.answer().is_none());
    assert_fails(channel.turn(), ErrorKind::DeviceLost, &[]);

    let (pair, _peer) = connect(healthy.pair(1), healthy.pair(1));
    finish(pair.execute(Request::probe())).unwrap();
}

#[test]
#[ignore = "needs the double"]
fn a_failed_device_answers_the_waiters_of_every_queue() {
    let hosts = [Host::new("double_picky"), Host::new("double_picky")];
    let pairs = hosts.each_ref().map(|(host, _)| host.pair(1));
    let receivers = pairs.each_ref().map(|pair| Waiting::new(pair.recv()));
    raise_device_event(c"double_picky", DEVICE_FATAL);
    for receiver in receivers {
        assert_fails(receiver.answer(), ErrorKind::DeviceLost, &["double_picky"]);
    }
    let later = CompletionQueue::new(pairs[0].domain().device(), &CompletionQueueOptions::new());
    assert_fails(later, ErrorKind::DeviceLost, &["double_picky"]);
}

#[test]
#[ignore = "needs the double"]
fn a_failed_queue_pair_or_shared_receive_queue_answers_its_waiters() {
    let (host, mut channel) = Host::new("double_eth");
    let shared = SharedReceiveQueue::new(&host.domain, &host.queue, &options(1)).unwrap();
    let (pair, _peer) = host.stalled_pair();
    let sender = Waiting::new(pair.execute(Request::send(host.buffer())));
    let receiver = Waiting::new(shared.recv());
    raise_queue_event(QP_FATAL, pair.number());
    eventually(|| channel.turn().ok().and(pair.error()));
    assert_fails(sender.answer(), ErrorKind::QueuePairFailed, &["error state"]);
    assert!(shared.error().is_none());
    raise_queue_event(SRQ_ERR, 0);
    assert_fails(receiver.answer(), ErrorKind::QueuePairFailed, &["fatal"]);
}

#[test]
#[ignore = "needs the double"]
fn a_failed_poll_is_not_taken_for_the_clean_end_of_a_connection() {
    let (host, _channel) = Host::new("double_eth");
    let (pair, _peer) = connect(host.pair(1), host.pair(1));
    // The poll that fails is the one that would show that no message is left in the device.
    fail_polls_after(1);
    pair.fail(Error::new(ErrorKind::Disconnected, "closed"));
    fail_polls_after(-1);
    assert_fails(finish(pair.recv()), ErrorKind::DeviceLost, &["poll"]);
}

#[test]
#[ignore = "needs the double"]
fn a_repeated_completion_of_a_dropped_queue_does_not_match_its_successor() {
    let ((host, _channel), (far, _far_channel)) =
        (Host::new("double_eth"), Host::new("double_eth"));
    // A shared receive queue has no number to check, so only its generations protect it.
    let new = || {
        let shared = SharedReceiveQueue::new(&host.domain, &host.queue, &options(1)).unwrap();
        shared.post_recv(host.buffer()).unwrap();
        shared
    };
    let old = new();
    let (pair, peer) = connect(old.queue_pair(&options(1)).unwrap(), far.pair(1));
    finish(peer.execute(Request::send(far.buffer()))).unwrap();
    Habit::RepeatCompletions.during(|| finish(old.recv()).unwrap());
    drop((pair, old));
    for successor in [new(), new()] {
        assert!(Habit::ReplayLast.during(|| successor.recv().now_or_never()).is_none());
    }
}

#[test]
#[ignore = "needs the double"]
fn a_repeated_completion_of_another_queue_pair_is_ignored_when_the_generation_has_come_round() {
    let ((host, _channel), (far, _far_channel)) =
        (Host::new("double_eth"), Host::new("double_eth"));
    let empty = || Request::send(Buffers::default());
    let (old, peer) = connect(host.pair(1), far.pair(1));
    old.post_recv(Buffers::default()).unwrap();
    finish(peer.execute(empty())).unwrap();
    Habit::RepeatCompletions.during(|| finish(old.recv()).unwrap());
    drop(old);

    // Generations have 12 bits, so one of these receives has the old one's id.
    let (pair, peer) = connect(host.pair(1), far.pair(1));
    for _ in 0..4096 {
        pair.post_recv(Buffers::default()).unwrap();
        assert!(Habit::ReplayLast.during(|| pair.recv().now_or_never()).is_none());
        finish(peer.execute(empty())).unwrap();
        finish(pair.recv()).unwrap();
    }
}
