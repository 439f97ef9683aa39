//! Queues without a runtime, and the controls of the libibverbs double.

#![allow(unsafe_code)]

use std::cell::RefCell;
use std::ffi::{CStr, c_char, c_int};
use std::pin::Pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::task::{Context, Poll, Wake, Waker};
use std::time::{Duration, Instant};

use rdma_core::*;
use rustix::event::{PollFd, PollFlags, Timespec, poll};

/// Turns a hang into a failure.
pub const HANG: Duration = Duration::from_secs(20);

/// A domain and a completion queue.
pub struct Host {
    pub domain: ProtectionDomain,
    pub queue: CompletionQueue,
}

impl Host {
    pub fn new(device: &str) -> (Self, CompletionChannel) {
        let device = Device::open(device).unwrap();
        let options = CompletionQueueOptions::new().capacity(4096).wait(Wait::Sleep);
        let (queue, channel) = CompletionQueue::new(&device, &options).unwrap();
        (Self { domain: ProtectionDomain::new(&device).unwrap(), queue }, channel)
    }

    /// A queue pair that waits for a silent peer for longer than any test runs.
    pub fn pair(&self, depth: usize) -> QueuePair {
        QueuePair::new(&self.domain, &self.queue, &options(depth)).unwrap()
    }

    /// A queue pair whose requests stay in flight, and the peer that never answers them.
    pub fn stalled_pair(&self) -> (QueuePair, QueuePair) {
        let (pair, peer) = (self.pair(4), self.pair(4));
        pair.connect(&peer.endpoint().unwrap()).unwrap();
        (pair, peer)
    }

    pub fn buffer(&self) -> Buffer {
        self.domain.allocate(8).unwrap()
    }
}

pub fn options(depth: usize) -> QueuePairOptions {
    let options = QueuePairOptions::new().send_depth(depth).receive_depth(depth);
    options.peer_timeout(Duration::from_secs(600))
}

pub fn connect(left: QueuePair, right: QueuePair) -> (QueuePair, QueuePair) {
    left.connect(&right.endpoint().unwrap()).unwrap();
    right.connect(&left.endpoint().unwrap()).unwrap();
    (left, right)
}

/// Repeats `attempt` until it gives something.
#[track_caller]
pub fn eventually<T>(mut attempt: impl FnMut() -> Option<T>) -> T {
    let deadline = Instant::now() + HANG;
    loop {
        if let Some(value) = attempt() {
            return value;
        }
        assert!(Instant::now() < deadline, "it never happened");
        std::thread::yield_now();
    }
}

/// Polls `future` until it is ready, without waiting for a wake-up.
#[track_caller]
pub fn finish<F: Future>(future: F) -> F::Output {
    let mut future = std::pin::pin!(future);
    eventually(|| futures::FutureExt::now_or_never(future.as_mut()))
}

pub fn is_readable(channel: &CompletionChannel) -> bool {
    poll(&mut [PollFd::new(channel, PollFlags::IN)], Some(&Timespec::default())).unwrap() == 1
}

/// A future that is pending, with a waker that records whether it was woken.
pub struct Waiting<F> {
    future: Pin<Box<F>>,
    woken: Arc<Flag>,
}

#[derive(Default)]
struct Flag(AtomicBool);

impl Wake for Flag {
    fn wake(self: Arc<Self>) {
        self.0.store(true, Ordering::SeqCst);
    }
}

impl<F: Future> Waiting<F> {
    #[track_caller]
    pub fn new(future: F) -> Self {
        let mut waiting = Self { future: Box::pin(future), woken: Arc::default() };
        assert!(waiting.poll().is_pending());
        waiting
    }

    fn poll(&mut self) -> Poll<F::Output> {
        self.future.as_mut().poll(&mut Context::from_waker(&Waker::from(self.woken.clone())))
    }

    pub fn was_woken(&self) -> bool {
        self.woken.0.load(Ordering::SeqCst)
    }

    /// Polls only after a wake-up, as an executor does.
    #[track_caller]
    pub fn answer(mut self) -> F::Output {
        eventually(|| match self.woken.0.swap(false, Ordering::SeqCst).then(|| self.poll())? {
            Poll::Ready(output) => Some(output),
            Poll::Pending => None,
        })
    }
}

/// One of the double's own functions.
///
/// # Safety
///
/// `F` must be its type.
unsafe fn control<F: Copy>(name: &str) -> F {
    // SAFETY: the caller's promise, and the library is never unloaded.
    unsafe {
        *std::mem::ManuallyDrop::new(libloading::Library::new("libibverbs.so.1").unwrap())
            .get(name)
            .unwrap()
    }
}

/// The habits of the double that a thread can turn on and off.
#[derive(Clone, Copy)]
pub enum Habit {
    /// A failed queue pair's shared receive is flushed after a delay.
    FlushLate,
    /// Each completion is followed by the one before it.
    RepeatCompletions,
    /// Each poll repeats the last completion that was taken under the habit above.
    ReplayLast,
}

impl Habit {
    pub fn during<T>(self, action: impl FnOnce() -> T) -> T {
        let name = match self {
            Self::ReplayLast => "double_replay",
            Self::FlushLate => "double_flush_late",
            Self::RepeatCompletions => "double_haunt",
        };
        // SAFETY: this is the type of all three functions.
        let set = unsafe { control::<extern "C" fn(bool)>(name) };
        set(true);
        let result = action();
        set(false);
        result
    }
}

/// Makes this thread's polls fail after `count` more, until this is called with -1.
pub fn fail_polls_after(count: c_int) {
    // SAFETY: this is the function's type.
    unsafe { control::<extern "C" fn(c_int)>("double_fail_polls_after")(count) }
}

/// Makes this thread's posting take `count` more requests, and then refuse one, or all of them until
/// this is called with -1.
pub fn refuse_after(count: c_int, is_lasting: bool) {
    // SAFETY: this is the function's type.
    unsafe { control::<extern "C" fn(c_int, bool)>("double_refuse_after")(count, is_lasting) }
}

/// This thread's send doorbells, signalled sends and receive doorbells so far.
pub fn bus_transactions() -> [u32; 3] {
    let names = ["double_send_doorbells", "double_signalled_sends", "double_receive_doorbells"];
    // SAFETY: this is the type of all three functions.
    names.map(|name| unsafe { control::<extern "C" fn() -> u32>(name)() })
}

pub fn raise_device_event(device: &CStr, code: c_int) {
    // SAFETY: this is the function's type, and the name is terminated.
    unsafe {
        control::<extern "C" fn(*const c_char, c_int)>("double_raise_event")(device.as_ptr(), code)
    }
}

pub fn raise_queue_event(code: c_int, number: u32) {
    // SAFETY: this is the function's type.
    unsafe { control::<extern "C" fn(c_int, u32)>("double_raise_queue_event")(code, number) }
}

/// Runs `drainer` on another thread, and stops it in its first poll of the double, after the
/// device has given it its entries. Runs `meanwhile`, and then lets the drainer finish.
pub fn while_draining(drainer: impl FnOnce() + Send, meanwhile: impl FnOnce()) {
    thread_local!(static PAUSE: RefCell<Option<Box<dyn FnOnce()>>> = const { RefCell::new(None) });
    extern "C" fn pause_once() {
        PAUSE.take().into_iter().for_each(|pause| pause());
    }
    std::thread::scope(|scope| {
        let (has_paused, paused) = std::sync::mpsc::channel();
        let (_resume, resumed) = std::sync::mpsc::channel::<()>();
        scope.spawn(move || {
            PAUSE.set(Some(Box::new(move || {
                has_paused.send(()).unwrap();
                resumed.recv().unwrap_err();
            })));
            // SAFETY: this is the function's type.
            unsafe { control::<extern "C" fn(extern "C" fn())>("double_after_poll")(pause_once) };
            drainer();
        });
        paused.recv().unwrap();
        meanwhile();
    });
}
