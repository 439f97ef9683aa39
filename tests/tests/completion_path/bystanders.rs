//! A destructor, a waker or a log subscriber that blocks or panics harms no other operation.

use std::pin::pin;
use std::sync::{Arc, Mutex, mpsc};
use std::task::{Context, Wake, Waker};

use futures::FutureExt;
use rdma_core::*;
use rdma_tests::assert_fails;
use tracing_subscriber::layer::{Layer, SubscriberExt};

use crate::fixture::{HANG, Host, Waiting, connect, finish};

/// Storage whose destructor runs a closure.
struct Hooked(Vec<u8>, Box<dyn FnMut() + Send>);

impl AsMut<[u8]> for Hooked {
    fn as_mut(&mut self) -> &mut [u8] {
        &mut self.0
    }
}

impl Drop for Hooked {
    fn drop(&mut self) {
        (self.1)();
    }
}

/// Cancels a transfer on `pair` and drops its memory, so that only the posted request holds it.
fn orphan_storage(pair: &QueuePair, destructor: impl FnMut() + Send + 'static) {
    let memory = pair.domain().register(Hooked(vec![0; 8], Box::new(destructor))).unwrap();
    let transfer = Transfer::write(&memory, RemoteRegion::new(0, 8, 0)).over([pair]);
    assert!(transfer.now_or_never().is_none());
}

#[test]
fn a_destructor_that_takes_a_lock_does_not_run_inside_a_call_that_holds_it() {
    let (host, _channel) = Host::new(Device::SOFT);
    let (pair, _peer) = host.stalled_pair();
    let (lock, (has_run, ran)) = (Arc::new(Mutex::new(())), mpsc::channel());
    let (its_lock, caller) = (lock.clone(), std::thread::current().id());
    orphan_storage(&pair, move || {
        // On the caller's thread this would deadlock, so it reports that instead.
        let locked = std::thread::current().id() != caller && its_lock.lock().is_ok();
        has_run.send(locked).unwrap();
    });
    let held = lock.lock().unwrap();
    drop(pair);
    drop(held);
    assert_eq!(ran.recv_timeout(HANG), Ok(true));
}

#[test]
fn storage_that_no_request_holds_is_dropped_with_its_memory() {
    let ((host, _channel), (has_run, ran)) = (Host::new(Device::SOFT), mpsc::channel());
    let report = move || has_run.send(std::thread::current().id()).unwrap();
    drop(host.domain.register(Hooked(vec![0; 8], Box::new(report))).unwrap());
    assert_eq!(ran.try_recv(), Ok(std::thread::current().id()));
}

#[test]
fn a_destructor_that_panics_harms_neither_a_waiter_nor_the_next_destructor() {
    let (host, _channel) = Host::new(Device::SOFT);
    let ((pair, _peer), (has_run, ran)) = (host.stalled_pair(), mpsc::channel());
    orphan_storage(&pair, || panic!("this destructor panics"));
    orphan_storage(&pair, move || has_run.send(()).unwrap());
    let bystander = Waiting::new(pair.execute(Request::send(host.buffer())));
    pair.fail(Error::new(ErrorKind::Other, "on purpose"));
    assert_fails(bystander.answer(), ErrorKind::Other, &["on purpose"]);
    assert_eq!(ran.recv_timeout(HANG), Ok(()));
}

struct Panicking;

impl Wake for Panicking {
    fn wake(self: Arc<Self>) {
        panic!("this waker panics");
    }
}

fn wait_with_a_panicking_waker(future: std::pin::Pin<&mut impl Future>) {
    let waker = Waker::from(Arc::new(Panicking));
    assert!(future.poll(&mut Context::from_waker(&waker)).is_pending());
}

#[test]
fn a_waker_that_panics_costs_no_other_waiter_its_wake_up() {
    let (host, _channel) = Host::new(Device::SOFT);
    let (pair, _peer) = host.stalled_pair();
    let send = || pair.execute(Request::send(host.buffer()));
    // Each kind of wait has a panicking waker ahead of a sound one. The depth is four, so the
    // last two sends wait for room.
    let (mut posted, mut receiving, mut queued) = (pin!(send()), pin!(pair.recv()), pin!(send()));
    wait_with_a_panicking_waker(posted.as_mut());
    wait_with_a_panicking_waker(receiving.as_mut());
    let (senders, receiver) = ([(); 3].map(|()| Waiting::new(send())), Waiting::new(pair.recv()));
    wait_with_a_panicking_waker(queued.as_mut());
    let waiting_for_room = Waiting::new(send());

    pair.fail(Error::new(ErrorKind::Other, "on purpose"));
    for sender in senders.into_iter().chain([waiting_for_room]) {
        assert_fails(sender.answer(), ErrorKind::Other, &["on purpose"]);
    }
    assert_fails(receiver.answer(), ErrorKind::Other, &["on purpose"]);
}

#[test]
fn a_waker_that_panics_does_not_keep_a_queue_pair_from_being_destroyed() {
    let (host, _channel) = Host::new(Device::SOFT);
    let shared = SharedReceiveQueue::new(&host.domain, &host.queue, &QueuePairOptions::new());
    let (pair, peer) =
        (shared.unwrap().queue_pair(&QueuePairOptions::new()).unwrap(), host.pair(1));
    pair.connect(&peer.endpoint().unwrap()).unwrap();
    pair.try_submit(1, Request::send(host.buffer())).unwrap();
    let mut next = pin!(host.queue.next());
    wait_with_a_panicking_waker(next.as_mut());
    drop(pair);
    assert!(host.queue.try_next().unwrap().1.unwrap_err().into_inner().is_some());
}

impl<S: tracing::Subscriber> Layer<S> for Panicking {
    fn on_event(&self, _: &tracing::Event<'_>, _: tracing_subscriber::layer::Context<'_, S>) {
        panic!("this subscriber panics");
    }
}

#[test]
fn a_log_subscriber_that_panics_changes_nothing() {
    // With a single subscriber, tracing lets another test's thread decide that nobody listens.
    let _second = tracing::Dispatch::new(tracing_subscriber::registry());
    tracing::subscriber::with_default(tracing_subscriber::registry().with(Panicking), || {
        let (host, _channel) = Host::new(Device::SOFT);
        let (left, right) = connect(host.pair(4), host.pair(4));
        let receiver = Waiting::new(left.recv());
        let refused = left.execute(Request::write(host.buffer(), RemoteRegion::new(8, 8, 1)));
        assert_fails(finish(refused), ErrorKind::RemoteAccess, &[]);
        assert_fails(receiver.answer(), ErrorKind::RemoteAccess, &[]);
        drop((left, right));
        let (left, _right) = connect(host.pair(4), host.pair(4));
        finish(left.execute(Request::probe())).unwrap();
    });
}
