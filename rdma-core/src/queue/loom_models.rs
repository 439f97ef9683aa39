//! Loom explores the interleavings of the real completion path, through its public methods, on a
//! modelled device. A lost wake-up shows as a deadlock, a report that is read too early as a wrong
//! value, and work that two threads touch as a race on its slot's cell.

use std::future::poll_fn;
use std::pin::pin;
use std::sync::LazyLock;
use std::task::Poll;

use futures::future::{Either, select};
use futures::{FutureExt, SinkExt, StreamExt};
use loom::future::block_on;
use loom::thread::JoinHandle;

use super::loom_device::{self, Device, Model, REFUSED};
use super::work_queues::WorkQueues;
use super::{
    CompletionChannel, CompletionQueue, CompletionQueueOptions, QueuePair, QueuePairType, Turn,
    Wait,
};
use crate::buffer::Buffers;
use crate::error::ErrorKind;
use crate::memory::ProtectionDomain;
use crate::options::QueuePairOptions;
use crate::work::{Completion, Request};

/// Checks every interleaving of `model` that has at most `preemptions`.
fn check(preemptions: usize, model: fn()) {
    let mut builder = loom::model::Builder::new();
    (builder.preemption_bound, builder.max_branches) = (Some(preemptions), 10_000);
    builder.check(move || spawn(model).join().unwrap());
}

/// Loom's default stack is too small for an unoptimised drain.
fn spawn<T: Send + 'static>(body: impl FnOnce() -> T + Send + 'static) -> JoinHandle<T> {
    loom::thread::Builder::new().stack_size(0x4000).spawn(body).unwrap()
}

#[derive(Clone)]
struct Host {
    device: Device,
    queue: CompletionQueue,
    pair: QueuePair,
}

impl Host {
    /// A connected queue pair with `depth` slots for sends and one for a receive.
    fn new(depth: usize, defers: bool) -> (Self, CompletionChannel) {
        Self::with_receives(depth, 1, defers)
    }

    fn with_receives(depth: usize, receives: usize, defers: bool) -> (Self, CompletionChannel) {
        static DOMAIN: LazyLock<ProtectionDomain> = LazyLock::new(|| {
            ProtectionDomain::new(&crate::device::Device::open("soft").unwrap()).unwrap()
        });
        let device = Device::new(defers);
        let options = CompletionQueueOptions::new().capacity(depth + receives).wait(Wait::Sleep);
        let (queue, channel) = CompletionQueue::on(
            DOMAIN.device(),
            loom_device::CompletionQueue::on(&device),
            &options,
        )
        .unwrap();
        let options = QueuePairOptions::new().send_depth(depth).receive_depth(receives);
        let create = || Ok::<loom_device::WorkQueue, _>(Model::on(&device));
        let queues =
            WorkQueues::new(&DOMAIN, &queue, (QueuePairType::Connected, &options), None, create);
        let pair = QueuePair(queues.unwrap());
        pair.mark_connected();
        (Self { device, queue, pair }, channel)
    }

    fn spawn<T: Send + 'static>(
        &self,
        body: impl FnOnce(&Self) -> T + Send + 'static,
    ) -> JoinHandle<T> {
        let this = self.clone();
        spawn(move || body(&this))
    }

    /// Sends, and checks that the result is this request's own.
    async fn send(&self, value: u32) {
        assert_is_own(&self.pair.execute(send(value)).await.unwrap(), value);
    }

    /// Drains as any future does that finds nothing for itself.
    fn drain(&self) {
        self.queue.state().drain_or_kick();
    }

    /// Serves the queue as a runtime's task does, for ever.
    async fn drive(&self, channel: &mut CompletionChannel) {
        poll_fn(|cx| {
            while channel.poll_turn(cx).is_ready() || self.device.poll_readable(cx).is_ready() {}
            Poll::Pending
        })
        .await
    }

    /// Runs `future` and the driver on this thread, as a current-thread runtime does.
    fn run<T>(&self, channel: &mut CompletionChannel, future: impl Future<Output = T>) -> T {
        match block_on(select(pin!(future), pin!(self.drive(channel)))) {
            Either::Left((output, _)) => output,
            Either::Right(_) => unreachable!("the driver never ends"),
        }
    }

    /// Runs `task` on a new thread, and the driver on this one until the task has ended.
    fn run_beside(
        &self,
        channel: &mut CompletionChannel,
        task: impl FnOnce(&Self) + Send + 'static,
    ) {
        let (_ended, ends) = futures::channel::oneshot::channel::<()>();
        let task = self.spawn(move |host| {
            task(host);
            drop(_ended);
        });
        let _ = self.run(channel, ends);
        task.join().unwrap();
    }
}

fn send(value: u32) -> Request {
    Request::send(Buffers::default()).with_immediate(value)
}

fn assert_is_own(completion: &Completion, value: u32) {
    assert_eq!(completion.requests()[0].immediate, Some(value));
    assert_eq!(completion.timestamp().unwrap().ticks(), u64::from(value));
}

#[test]
fn two_futures_drain_for_each_other() {
    check(2, || {
        let (host, mut channel) = Host::new(2, false);
        let (_ended, ends) = futures::channel::oneshot::channel::<()>();
        let other = host.spawn(move |host| {
            block_on(host.send(1));
            drop(_ended);
        });
        let _ = host.run(&mut channel, host.send(2).then(|()| ends));
        other.join().unwrap();
    });
}

#[test]
fn a_slot_is_reused_while_a_second_thread_drains() {
    check(2, || {
        let (host, mut channel) = Host::new(1, false);
        let drainer = host.spawn(Host::drain);
        host.run(&mut channel, host.send(1).then(|()| host.send(2)));
        drainer.join().unwrap();
    });
}

#[test]
fn a_slot_passes_to_a_future_that_waits_for_room() {
    check(3, || {
        let (host, mut channel) = Host::new(1, false);
        host.pair.try_submit(1, send(1)).unwrap();
        let taker = host.spawn(|host| block_on(host.queue.next()).unwrap().1.unwrap());
        host.run(&mut channel, host.pair.submit(2, send(2))).unwrap();
        assert_is_own(&taker.join().unwrap(), 1);
        assert_is_own(&host.queue.try_next().unwrap().1.unwrap(), 2);
    });
}

#[test]
fn a_completion_at_any_moment_of_arming_reaches_a_future_on_another_thread() {
    check(1, || {
        let (host, mut channel) = Host::new(1, true);
        host.run_beside(&mut channel, |host| {
            let (mut sending, mut adapter) = (pin!(host.send(1)), None);
            block_on(poll_fn(|cx| {
                let polled = sending.as_mut().poll(cx);
                adapter.get_or_insert_with(|| host.spawn(|host| host.device.complete_one()));
                polled
            }));
            adapter.unwrap().join().unwrap();
        });
    });
}

#[test]
fn a_cancelled_operation_frees_its_slot_exactly_once() {
    check(2, || {
        let (host, mut channel) = Host::new(1, true);
        let mut sending = host.pair.execute(send(1));
        assert!((&mut sending).now_or_never().is_none());
        host.device.complete_one();
        let drainer = host.spawn(Host::drain);
        drop(sending);
        host.run(&mut channel, host.pair.submit(2, send(2))).unwrap();
        drainer.join().unwrap();
        assert_eq!(host.pair.try_submit(3, send(3)).unwrap_err().kind(), ErrorKind::WouldBlock);
        assert!(!host.queue.state().driver.counts().has_waiters());
    });
}

#[test]
fn a_sink_that_waits_for_room_gets_it_from_whoever_drains() {
    check(2, || {
        let (host, mut channel) = Host::new(1, true);
        let mut sink = host.pair.sink();
        block_on(sink.send(send(1))).unwrap();
        host.device.complete_one();
        let drainer = host.spawn(Host::drain);
        host.run(&mut channel, sink.send(send(2))).unwrap();
        drainer.join().unwrap();
        assert_eq!(host.pair.try_submit(3, send(3)).unwrap_err().kind(), ErrorKind::WouldBlock);
    });
}

#[test]
fn a_pipeline_gets_a_result_that_another_thread_drains() {
    check(2, || {
        let (host, mut channel) = Host::new(1, false);
        let mut pipeline = host.pair.pipeline();
        pipeline.push(send(1)).unwrap();
        pipeline.post();
        let drainer = host.spawn(Host::drain);
        assert_is_own(&host.run(&mut channel, pipeline.next()).unwrap().unwrap(), 1);
        drainer.join().unwrap();
    });
}

#[test]
fn an_event_loop_gets_a_tagged_result_that_another_thread_drains() {
    check(4, || {
        let (host, mut channel) = Host::new(1, false);
        host.pair.try_submit(1, send(1)).unwrap();
        let drainer = host.spawn(Host::drain);
        let result = loop {
            if let Some((_, result)) = host.queue.try_next() {
                break result;
            }
            if channel.turn().unwrap() == Turn::Sleep {
                block_on(poll_fn(|cx| host.device.poll_readable(cx)));
            }
        };
        assert_is_own(&result.unwrap(), 1);
        drainer.join().unwrap();
    });
}

#[test]
fn a_flush_and_a_future_that_drains_its_own_completion_do_not_miss_each_other() {
    check(2, || {
        let (host, mut channel) = Host::new(1, true);
        let mut sending = pin!(host.send(1));
        assert!((&mut sending).now_or_never().is_none());
        host.device.complete_one();
        let (_ended, ends) = futures::channel::oneshot::channel::<()>();
        let flusher = host.spawn(move |host| {
            block_on(host.pair.flush()).unwrap();
            drop(_ended);
        });
        let _ = host.run(&mut channel, sending.then(|()| ends));
        flusher.join().unwrap();
    });
}

#[test]
fn a_flush_does_not_miss_a_failure_that_its_future_has_taken() {
    check(1, || {
        let (host, _channel) = Host::new(1, true);
        let mut sending = host.pair.execute(send(REFUSED));
        assert!((&mut sending).now_or_never().is_none());
        host.device.complete_one();
        // The flush hears of the failure only through the slot, which a third thread has freed.
        let flusher = host.spawn(|host| {
            loom::thread::yield_now();
            host.pair.flush().now_or_never()
        });
        host.spawn(Host::drain).join().unwrap();
        let _ = (&mut sending).now_or_never();
        assert!(!matches!(flusher.join().unwrap(), Some(Ok(()))));
    });
}

#[test]
fn a_receiver_is_woken_to_replace_the_receive_that_another_took() {
    check(3, || {
        let (host, _channel) = Host::new(1, true);
        host.pair.post_recv(Buffers::default()).unwrap();
        host.device.complete_one();
        host.drain();
        // Whichever of the two does not get the message must come to see the room.
        let receive_or_see_room = |host: &Host| {
            let mut receiving = pin!(host.pair.recv());
            block_on(poll_fn(|cx| match receiving.as_mut().poll(cx) {
                Poll::Ready(received) => Poll::Ready(received.unwrap().immediate()),
                Poll::Pending if host.pair.receive_room() == 1 => Poll::Ready(None),
                Poll::Pending => Poll::Pending,
            }))
        };
        let other = host.spawn(receive_or_see_room);
        assert_eq!(receive_or_see_room(&host).xor(other.join().unwrap()), Some(7));
    });
}

#[test]
fn a_receiver_that_is_cancelled_passes_its_wake_up_on() {
    check(2, || {
        let (host, _channel) = Host::new(1, true);
        host.pair.post_recv(Buffers::default()).unwrap();
        let mut cancelled = Box::pin(host.pair.recv());
        assert!((&mut cancelled).now_or_never().is_none());
        let receiver = host.spawn(|host| block_on(host.pair.recv()).unwrap().immediate());
        let adapter = host.spawn(|host| {
            host.device.complete_one();
            host.drain();
        });
        drop(cancelled);
        adapter.join().unwrap();
        assert_eq!(receiver.join().unwrap(), Some(7));
    });
}

#[test]
fn dropping_the_channel_delivers_a_message_that_has_arrived_and_then_the_cause() {
    check(3, || {
        let (host, channel) = Host::new(1, true);
        host.pair.post_recv(Buffers::default()).unwrap();
        host.device.complete_one();
        let receiver = host.spawn(|host| {
            assert_eq!(block_on(host.pair.recv()).unwrap().immediate(), Some(7));
            assert_eq!(block_on(host.pair.recv()).unwrap_err().kind(), ErrorKind::Shutdown);
        });
        drop(channel);
        receiver.join().unwrap();
    });
}

#[test]
fn dropping_the_channel_answers_a_future_whose_completion_never_comes() {
    check(3, || {
        let (host, channel) = Host::new(1, true);
        let sender = host.spawn(|host| block_on(host.pair.execute(send(1))).unwrap_err().kind());
        drop(channel);
        assert_eq!(sender.join().unwrap(), ErrorKind::Shutdown);
    });
}

#[test]
fn a_future_that_changes_its_waker_is_woken_through_the_new_one() {
    check(2, || {
        let (host, mut channel) = Host::new(1, true);
        let mut sending = pin!(host.send(1));
        assert!((&mut sending).now_or_never().is_none());
        host.device.complete_one();
        let drainer = host.spawn(Host::drain);
        host.run(&mut channel, sending);
        // This one can get the slot while the drainer is still taking the first one's waker.
        let mut sending = pin!(host.send(2));
        assert!((&mut sending).now_or_never().is_none());
        host.device.complete_one();
        host.run(&mut channel, sending);
        drainer.join().unwrap();
    });
}

#[test]
fn a_pipeline_that_posts_while_it_waits_for_room_gets_it_from_whoever_drains() {
    check(2, || {
        let (host, mut channel) = Host::new(1, true);
        assert!(host.send(1).now_or_never().is_none());
        let mut pipeline = host.pair.pipeline();
        pipeline.push(send(2)).unwrap();
        assert!(pipeline.next().now_or_never().is_none());
        host.device.complete_one();
        let drainer = host.spawn(Host::drain);
        while pipeline.unposted() > 0 {
            loom::thread::yield_now();
            pipeline.post();
        }
        drainer.join().unwrap();
        host.device.complete_one();
        assert_is_own(&host.run(&mut channel, pipeline.next()).unwrap().unwrap(), 2);
    });
}

#[test]
fn a_receiver_that_drains_wakes_another_for_the_message_that_it_leaves() {
    check(3, || {
        let (host, _channel) = Host::with_receives(1, 2, true);
        (0..2).for_each(|_| host.pair.post_recv(Buffers::default()).unwrap());
        let receive =
            |host: &Host| assert_eq!(block_on(host.pair.recv()).unwrap().immediate(), Some(7));
        let other = host.spawn(receive);
        (0..2).for_each(|_| host.device.complete_one());
        receive(&host);
        // This stands in for the driver, in case the second message is still with the device.
        host.drain();
        other.join().unwrap();
    });
}
