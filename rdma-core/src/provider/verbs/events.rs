//! An adapter's asynchronous events. They go to subscribers, and to the queues that they concern.
//!
//! From the first completion queue on, a thread reads them. Nobody else can: a waiter may be
//! spinning, or asleep on a channel that a failed queue will never signal.

#![allow(unsafe_code)]

use std::collections::VecDeque;
use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::ptr::NonNull;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use libc::c_int;
use rustc_hash::FxHashMap;
use rustix::event::{PollFd, PollFlags, poll};
use zerocopy::FromZeros;

use super::abi::*;
use super::library::Ibverbs;
use super::{Device, status};
use crate::description::DeviceEvent;
use crate::error::{Error, ErrorKind, Result};
use crate::event_fd::EventFd;
use crate::log;
use crate::provider::api::{EventSource, FatalErrorHandler, Subscriber, Subscribers};
use crate::sync::{contain_panic, lock};

/// How long to wait for `LAST_WQE_REACHED`, which some drivers never raise.
const FLUSH_TIMEOUT: Duration = Duration::from_secs(1);

type Callback = Box<dyn FnOnce() + Send>;

pub(crate) struct AsyncEvents {
    verbs: &'static Ibverbs,
    device_name: String,
    subscribers: Subscribers,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    /// `None` once the device is being closed.
    context: Option<Context>,
    /// Wakes the thread, if that has been started.
    thread: Option<Arc<EventFd>>,
    is_lost: bool,
    /// By the address of the queue, which is how events name it.
    queues: FxHashMap<usize, Queue>,
    /// Queue pairs whose `LAST_WQE_REACHED` is awaited, in the order of their deadlines.
    flushes: VecDeque<(Instant, usize, Callback)>,
}

struct Context(NonNull<ibv_context>);

// SAFETY: libibverbs' calls are thread-safe.
unsafe impl Send for Context {}

struct Queue {
    on_fatal_error: FatalErrorHandler,
    is_completion_queue: bool,
    has_reached_last_wqe: bool,
}

impl AsyncEvents {
    /// # Safety
    ///
    /// The context must stay open until [`stop`](Self::stop) has returned.
    pub(super) unsafe fn new(
        verbs: &'static Ibverbs,
        context: NonNull<ibv_context>,
        device_name: &str,
    ) -> Arc<Self> {
        let state = Mutex::new(State { context: Some(Context(context)), ..State::default() });
        Arc::new(Self {
            verbs,
            device_name: device_name.into(),
            subscribers: Subscribers::new(),
            state,
        })
    }

    /// Ends the use of the context. The thread exits soon after, and is not waited for, because
    /// it may be the one that is dropping the device.
    pub(super) fn stop(&self) {
        let mut state = lock(&self.state);
        state.context = None;
        state.thread.as_deref().map(EventFd::signal);
    }

    /// Calls `handler` if the queue at `address` fails, until it is [forgotten](Self::forget).
    pub(super) fn watch(&self, address: usize, on_fatal_error: FatalErrorHandler) {
        let queue =
            Queue { on_fatal_error, is_completion_queue: false, has_reached_last_wqe: false };
        lock(&self.state).queues.insert(address, queue);
    }

    /// Like [`watch`](Self::watch), and also calls `handler` if the whole device fails.
    pub(super) fn watch_completion_queue(
        self: &Arc<Self>,
        address: usize,
        on_fatal_error: FatalErrorHandler,
        events: BorrowedFd<'_>,
    ) -> Result<()> {
        let mut state = lock(&self.state);
        if state.is_lost {
            return Err(self.device_lost());
        }
        if state.thread.is_none() {
            let (this, event_fd) = (self.clone(), Arc::new(EventFd::new()?));
            let start = |event_fd: Arc<EventFd>| {
                let events = events.try_clone_to_owned()?;
                let thread = std::thread::Builder::new().name("rdma-events".into());
                thread.spawn(move || this.run(&events, &event_fd))
            };
            start(event_fd.clone())
                .map_err(|error| Error::os("watch the device's events", error))?;
            state.thread = Some(event_fd);
        }
        let queue =
            Queue { on_fatal_error, is_completion_queue: true, has_reached_last_wqe: false };
        state.queues.insert(address, queue);
        Ok(())
    }

    /// Call this before destroying the queue, after which another one may get its address.
    pub(super) fn forget(&self, address: usize) {
        lock(&self.state).queues.remove(&address);
    }

    /// Calls `callback` once the failed queue pair at `address` has given back every shared
    /// receive that it had taken.
    pub fn after_last_wqe(&self, address: usize, callback: Callback) {
        let mut state = lock(&self.state);
        if state.is_lost || state.queues.get(&address).is_none_or(|it| it.has_reached_last_wqe) {
            drop(state);
            return callback();
        }
        state.flushes.push_back((Instant::now() + FLUSH_TIMEOUT, address, callback));
        state.thread.as_deref().map(EventFd::signal);
    }

    fn run(&self, events: &OwnedFd, event_fd: &EventFd) {
        loop {
            event_fd.clear();
            self.dispatch();
            let mut state = lock(&self.state);
            let (now, has_ended) = (Instant::now(), state.is_lost || state.context.is_none());
            if let Some((.., callback)) = state.flushes.pop_front_if(|it| has_ended || it.0 <= now)
            {
                drop(state);
                contain_panic(callback);
                continue;
            } else if has_ended {
                return;
            }
            let timeout = state.flushes.front().and_then(|flush| (flush.0 - now).try_into().ok());
            drop(state);
            let sources = [events.as_fd(), event_fd.as_fd()];
            let _ = poll(
                &mut sources.map(|it| PollFd::from_borrowed_fd(it, PollFlags::IN)),
                timeout.as_ref(),
            );
        }
    }

    /// Passes on all the events that the device has queued.
    pub fn dispatch(&self) {
        let mut callbacks = Vec::new();
        while let Some((code, event)) = self.take_event(&mut callbacks) {
            callbacks.drain(..).for_each(contain_panic);
            log::debug!(device = self.device_name, code, ?event, "device event");
        }
    }

    /// Announces the next event under the lock, which keeps events in order, and leaves in
    /// `callbacks` what has to run outside it.
    fn take_event(&self, callbacks: &mut Vec<Callback>) -> Option<(u32, Option<DeviceEvent>)> {
        let mut state = lock(&self.state);
        let context = state.context.as_ref().filter(|_| !state.is_lost)?.0.as_ptr();
        let mut raw = ibv_async_event::new_zeroed();
        // SAFETY: the context is open while the state has it, and the event is a whole struct.
        let event = match status(unsafe { (self.verbs.ibv_get_async_event)(context, &mut raw) }) {
            // SAFETY: the event was just taken, and is acknowledged once. That is done at once,
            // because destroying the event's queue waits for it.
            Ok(()) => unsafe {
                let event = translate(&raw);
                (self.verbs.ibv_ack_async_event)(&mut raw);
                event
            },
            Err(error) if error.kind() == io::ErrorKind::WouldBlock => return None,
            Err(error) if error.kind() == io::ErrorKind::Interrupted => return None,
            // The kernel has taken the device away from this process.
            Err(_) => Some(DeviceEvent::DeviceLost),
        };
        self.route(&mut state, (raw.event_type, raw.element.addr()), event, callbacks);
        event.inspect(|&event| self.subscribers.announce(event));
        Some((raw.event_type, event))
    }

    /// The lock has been held since the event was taken, and a queue is forgotten under it before
    /// it is destroyed, so `address` is not yet another queue's.
    fn route(
        &self,
        state: &mut State,
        (code, address): (u32, usize),
        event: Option<DeviceEvent>,
        callbacks: &mut Vec<Callback>,
    ) {
        let mut fail = |queue: &Queue, cause: Error| {
            let handler = queue.on_fatal_error.clone();
            callbacks.push(Box::new(move || handler(cause)));
        };
        if event == Some(DeviceEvent::DeviceLost) {
            state.is_lost = true;
            state.thread.as_deref().map(EventFd::signal);
            let queues = state.queues.values().filter(|queue| queue.is_completion_queue);
            return queues.for_each(|queue| fail(queue, self.device_lost()));
        }
        let (Some(queue), name) = (state.queues.get_mut(&address), &self.device_name) else {
            return;
        };
        match code {
            IBV_EVENT_CQ_ERR => {
                let message = format!("{name} reports that the completion queue has failed");
                fail(queue, Error::new(ErrorKind::DeviceLost, message));
            }
            IBV_EVENT_QP_FATAL | IBV_EVENT_SRQ_ERR | IBV_EVENT_WQ_FATAL => {
                let message = format!("{name} reports a fatal error of this queue; make a new one");
                fail(queue, Error::new(ErrorKind::QueuePairFailed, message));
            }
            IBV_EVENT_QP_LAST_WQE_REACHED => {
                queue.has_reached_last_wqe = true;
                let position = state.flushes.iter().position(|flush| flush.1 == address);
                callbacks.extend(position.and_then(|at| Some(state.flushes.remove(at)?.2)));
            }
            _ => {}
        }
    }

    fn device_lost(&self) -> Error {
        let message = format!("{} has failed or was removed", self.device_name);
        Error::new(ErrorKind::DeviceLost, message)
    }
}

impl Device {
    pub fn event_descriptor(&self) -> BorrowedFd<'_> {
        // SAFETY: the context is open, and keeps its descriptor so.
        unsafe { BorrowedFd::borrow_raw((*self.context.as_ptr()).async_fd) }
    }
}

impl EventSource for Arc<Device> {
    fn descriptor(&self) -> BorrowedFd<'_> {
        self.event_descriptor()
    }

    fn subscribers(&self) -> &Subscribers {
        &self.events.subscribers
    }

    fn read(&self, _: &Subscriber) {
        self.events.dispatch();
    }
}

/// # Safety
///
/// The event must have been taken, and not acknowledged.
unsafe fn translate(event: &ibv_async_event) -> Option<DeviceEvent> {
    // SAFETY: the element is a union whose members start with it, and an integer is any bytes.
    let port = unsafe { (&raw const event.element).cast::<c_int>().read() } as u8;
    Some(match event.event_type {
        IBV_EVENT_PORT_ACTIVE => DeviceEvent::PortUp(port),
        IBV_EVENT_PORT_ERR => DeviceEvent::PortDown(port),
        IBV_EVENT_GID_CHANGE => DeviceEvent::GidsChanged(port),
        IBV_EVENT_LID_CHANGE
        | IBV_EVENT_PKEY_CHANGE
        | IBV_EVENT_SM_CHANGE
        | IBV_EVENT_CLIENT_REREGISTER => DeviceEvent::PortReconfigured(port),
        IBV_EVENT_QP_FATAL
        | IBV_EVENT_QP_REQ_ERR
        | IBV_EVENT_QP_ACCESS_ERR
        | IBV_EVENT_QP_LAST_WQE_REACHED => {
            // SAFETY: these name a queue pair, which cannot be destroyed before the acknowledgement.
            DeviceEvent::QueuePairFailed(unsafe { (*event.element.cast::<ibv_qp>()).qp_num })
        }
        IBV_EVENT_SRQ_ERR | IBV_EVENT_WQ_FATAL => DeviceEvent::ReceiveQueueFailed,
        IBV_EVENT_CQ_ERR => DeviceEvent::CompletionQueueFailed,
        IBV_EVENT_DEVICE_FATAL => DeviceEvent::DeviceLost,
        _ => return None,
    })
}
