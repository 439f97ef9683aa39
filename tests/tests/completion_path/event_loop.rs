//! A bare event loop is woken for work that another thread leaves to it.

use futures::FutureExt;
use rdma_core::*;

use crate::fixture::{Host, Waiting, connect, eventually, finish, is_readable, while_draining};

/// Takes results and turns the channel as `mio_echo` does, until it may block.
fn run_until_idle(host: &Host, channel: &mut CompletionChannel) -> usize {
    let mut results = 0;
    loop {
        results += std::iter::from_fn(|| host.queue.try_next()).count();
        if channel.turn().unwrap() == Turn::Sleep {
            return results;
        }
    }
}

#[test]
fn a_sleeping_loop_is_woken_when_a_future_takes_in_the_packet_of_a_tagged_receive() {
    let ((host, mut channel), (far, _far_channel)) =
        (Host::new(Device::SOFT), Host::new(Device::SOFT));
    let ((pair, peer), idle) = (connect(host.pair(4), far.pair(4)), host.pair(1));
    pair.submit_recv(1, host.buffer()).unwrap();
    assert_eq!(run_until_idle(&host, &mut channel), 0);
    peer.try_submit(2, Request::send(far.buffer())).unwrap();
    eventually(|| {
        assert!(idle.recv().now_or_never().is_none());
        (pair.counters().receives() == 1).then_some(())
    });
    assert!(is_readable(&channel));
    assert_eq!(run_until_idle(&host, &mut channel), 1);
}

#[test]
#[ignore = "needs the double"]
fn a_loop_is_woken_for_a_result_that_another_thread_was_delivering_as_it_went_to_sleep() {
    let (host, mut channel) = Host::new("double_eth");
    let (pair, peer) = connect(host.pair(4), host.pair(4));
    pair.try_submit(1, Request::probe()).unwrap();
    while_draining(
        || assert!(peer.recv().now_or_never().is_none()),
        || assert_eq!(run_until_idle(&host, &mut channel), 0),
    );
    assert!(is_readable(&channel));
    assert_eq!(run_until_idle(&host, &mut channel), 1);
    assert!(!is_readable(&channel));
}

#[test]
#[ignore = "needs the double"]
fn a_backlog_that_try_next_leaves_is_drained_by_the_loop() {
    const BACKLOG: usize = 600;
    let (host, mut channel) = Host::new("double_eth");
    let ((tagged, _peer), last) = (connect(host.pair(BACKLOG), host.pair(1)), host.pair(1));
    let (last, sender) = connect(last, host.pair(1));
    last.post_recv(host.buffer()).unwrap();
    let receiver = Waiting::new(last.recv());
    (0..BACKLOG).for_each(|_| tagged.try_submit(1, Request::probe()).unwrap());
    sender.try_submit(2, Request::send(host.buffer())).unwrap();
    while_draining(
        || assert!(host.queue.try_next().is_some()),
        || assert_eq!(run_until_idle(&host, &mut channel), 0),
    );
    assert!(is_readable(&channel));
    assert_eq!(run_until_idle(&host, &mut channel), BACKLOG);
    receiver.answer().unwrap();
}

#[test]
fn a_message_wakes_one_of_many_receivers_and_a_burst_wakes_as_many_as_it_needs() {
    let (host, _channel) = Host::new(Device::SOFT);
    let (pair, peer) = connect(host.pair(4), host.pair(4));
    (0..4).for_each(|_| pair.post_recv(host.buffer()).unwrap());
    let mut receivers = Vec::from_iter((0..100).map(|_| Waiting::new(pair.recv())));
    let sends = Vec::from_iter((0..3).map(|_| Request::send(host.buffer())));
    finish(peer.execute(sends)).unwrap();
    let woken = |receivers: &[Waiting<_>]| receivers.iter().filter(|it| it.was_woken()).count();
    assert!((1..=3).contains(&woken(&receivers)));
    // A receiver that was woken and is then cancelled passes its wake-up on.
    drop(receivers.remove(receivers.iter().position(Waiting::was_woken).unwrap()));
    for _ in 0..3 {
        let next = receivers.iter().position(Waiting::was_woken).unwrap();
        receivers.swap_remove(next).answer().unwrap();
    }
    assert!(woken(&receivers) <= 2);
}
