//! A bare event loop is woken for work that another thread leaves to it.

use futures::FutureExt;
use rdma_core::*;

use crate::fixture::{Host, Waiting, connect, eventually, is_readable, while_draining};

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
