//! A completion queue with its channel.

#![allow(unsafe_code)]

use std::cmp::Reverse;
use std::io;
use std::os::fd::{AsFd, BorrowedFd};
use std::ptr::{self, NonNull};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use zerocopy::FromZeros;

use super::abi::*;
use super::{
    Device, created, entries, locking_error, offered, set_nonblocking, status, warn_if_leaked,
};
use crate::error::{Error, ErrorKind, Result};
use crate::event_fd::WakeUp;
use crate::provider::api;
use crate::provider::api::FatalErrorHandler;
use crate::work::{Fields, RawCompletion};

struct Channel {
    raw: NonNull<ibv_comp_channel>,
    device: Arc<Device>,
}

impl Channel {
    fn descriptor(&self) -> BorrowedFd<'_> {
        // SAFETY: the channel is live and keeps its descriptor open.
        unsafe { BorrowedFd::borrow_raw(self.raw.as_ref().fd) }
    }

    /// Makes the queue with the best set of optional fields. No query says which fields a device
    /// has, or which go together, so this tries each set. Without any it makes a plain queue, which
    /// also avoids the phantom completions that older Soft-RoCE gives in an extended one.
    fn create_queue(
        &self,
        capacity: usize,
        required: Fields,
        wanted: Fields,
    ) -> io::Result<(NonNull<ibv_cq>, Option<Fields>, bool)> {
        let subsets = (1..=Fields::all().bits()).map(Fields::from_bits_truncate);
        let mut subsets: Vec<_> =
            subsets.filter(|&set| (required | wanted).contains(set)).collect();
        subsets
            .sort_by_key(|&set| Reverse([set & required, set].map(|set| set.bits().count_ones())));
        for (fields, reports_lids) in
            subsets.into_iter().flat_map(|set| [(set, true), (set, false)])
        {
            match self.create_extended(capacity, fields, reports_lids) {
                Ok(raw) => {
                    // SAFETY: the queue was just made.
                    let mut readable = unsafe { entries::readable_fields(raw.as_ptr()) };
                    if self.device.tick_converter.is_some() {
                        readable.set(Fields::WALL_CLOCK, readable.contains(Fields::TIMESTAMP));
                    }
                    return Ok((raw.cast(), Some(fields & readable), reports_lids));
                }
                Err(error)
                    if matches!(error.raw_os_error(), Some(libc::EOPNOTSUPP | libc::EINVAL)) => {}
                Err(error) => return Err(error),
            }
        }
        let (create, context) = (self.device.verbs.ibv_create_cq, self.device.context.as_ptr());
        // SAFETY: the context and its channel are live.
        let raw =
            unsafe { create(context, capacity as i32, ptr::null_mut(), self.raw.as_ptr(), 0) };
        created(raw).map(|raw| (raw, None, true))
    }

    fn create_extended(
        &self,
        capacity: usize,
        fields: Fields,
        reports_lids: bool,
    ) -> io::Result<NonNull<ibv_cq_ex>> {
        let fields = self.device.fields_from_driver(fields);
        let flag = |wanted, flag| if wanted { flag } else { 0 };
        let mut attributes = ibv_cq_init_attr_ex {
            cqe: capacity as u32,
            channel: self.raw.as_ptr(),
            wc_flags: IBV_WC_EX_WITH_BYTE_LEN
                | IBV_WC_EX_WITH_IMM
                | IBV_WC_EX_WITH_QP_NUM
                | IBV_WC_EX_WITH_SRC_QP
                | flag(reports_lids, IBV_WC_EX_WITH_SLID | IBV_WC_EX_WITH_SL)
                | flag(fields.contains(Fields::CVLAN), IBV_WC_EX_WITH_CVLAN)
                | flag(fields.contains(Fields::TIMESTAMP), IBV_WC_EX_WITH_COMPLETION_TIMESTAMP)
                | flag(
                    fields.contains(Fields::WALL_CLOCK),
                    IBV_WC_EX_WITH_COMPLETION_TIMESTAMP_WALLCLOCK,
                ),
            ..FromZeros::new_zeroed()
        };
        let create = offered(self.device.extensions.create_cq_ex)?;
        // SAFETY: the context and its channel are live, and the attributes are a whole struct.
        created(unsafe { create(self.device.context.as_ptr(), &mut attributes) })
    }
}

impl Drop for Channel {
    fn drop(&mut self) {
        // SAFETY: the channel is live, and is not used again.
        let destroyed = unsafe { (self.device.verbs.ibv_destroy_comp_channel)(self.raw.as_ptr()) };
        warn_if_leaked("a completion channel", destroyed);
    }
}

pub(crate) struct CompletionQueue {
    pub(super) raw: NonNull<ibv_cq>,
    /// The optional fields, or `None` if the queue is not an extended one.
    fields: Option<Fields>,
    /// Whether its entries give a datagram's source LID and service level.
    pub(super) reports_lids: bool,
    poll: PollCq,
    request_event: ReqNotifyCq,
    /// Whether an event has been asked for and not yet taken. There is never more than one.
    armed: AtomicBool,
    /// The descriptor that users watch. It covers the channel's, and can also be signalled by
    /// `wake`.
    wake_up: WakeUp,
    channel: Channel,
}

// SAFETY: libibverbs' calls are thread-safe.
unsafe impl Send for CompletionQueue {}
// SAFETY: as above.
unsafe impl Sync for CompletionQueue {}

impl CompletionQueue {
    pub fn new(
        device: &Arc<Device>,
        capacity: usize,
        required: Fields,
        wanted: Fields,
    ) -> Result<Arc<Self>> {
        let (verbs, context, name) = (device.verbs, device.context.as_ptr(), &device.name);
        let poll = device.operation(|context| context.poll_cq)?;
        let request_event = device.operation(|context| context.req_notify_cq)?;
        // SAFETY: the context is open.
        let raw =
            created(unsafe { (verbs.ibv_create_comp_channel)(context) }).map_err(|error| {
                Error::os(format_args!("make a completion channel on {name}"), error)
            })?;
        let channel = Channel { raw, device: device.clone() };
        set_nonblocking(channel.descriptor())?;
        let wake_up = WakeUp::beside(channel.descriptor())?;
        let (raw, fields, reports_lids) =
            channel.create_queue(capacity, required, wanted).map_err(|error| {
                locking_error(
                    format_args!("make a completion queue of {capacity} on {name}"),
                    error,
                )
            })?;
        let armed = AtomicBool::new(false);
        Ok(Arc::new(Self {
            raw,
            fields,
            reports_lids,
            poll,
            request_event,
            armed,
            wake_up,
            channel,
        }))
    }

    /// Takes the channel's event, if there is one. It is acknowledged at once, because destroying
    /// the queue would wait for ever for that.
    fn take_event(&self) -> Result<bool> {
        let verbs = self.channel.device.verbs;
        let (mut queue, mut context) = (ptr::null_mut(), ptr::null_mut());
        // SAFETY: the channel is live, and both places are valid.
        match status(unsafe {
            (verbs.ibv_get_cq_event)(self.channel.raw.as_ptr(), &mut queue, &mut context)
        }) {
            Ok(()) => {
                // SAFETY: this is the channel's only queue, and one event was taken for it.
                unsafe { (verbs.ibv_ack_cq_events)(self.raw.as_ptr(), 1) };
                Ok(true)
            }
            Err(error) if error.kind() == io::ErrorKind::WouldBlock => Ok(false),
            Err(error) => Err(self.lost("read the channel of", error)),
        }
    }

    #[cold]
    fn lost(&self, action: &str, error: io::Error) -> Error {
        let name = &self.channel.device.name;
        let message = format!(
            "cannot {action} a completion queue: {error}; {name} has failed or was removed"
        );
        Error::with_os_error(ErrorKind::DeviceLost, message, error)
    }
}

impl Drop for CompletionQueue {
    fn drop(&mut self) {
        self.channel.device.events.forget(self.raw.addr().get());
        // SAFETY: the queue is live and is not used again. Its queue pairs held it, and are gone.
        let destroyed = unsafe { (self.channel.device.verbs.ibv_destroy_cq)(self.raw.as_ptr()) };
        warn_if_leaked("a completion queue", destroyed);
    }
}

impl api::CompletionQueue for CompletionQueue {
    fn fields(&self) -> Fields {
        self.fields.unwrap_or_default()
    }

    #[inline(always)]
    fn poll(&self, each: impl FnMut(RawCompletion)) -> Result<usize> {
        // SAFETY: the queue is live and of the kind that `fields` says, and the drainer is alone.
        let polled = unsafe {
            match self.fields {
                None => entries::poll_plain(self.raw.as_ptr(), self.poll, each),
                Some(fields) => {
                    let (device, mut each) = (&self.channel.device, each);
                    let from_driver = device.fields_from_driver(fields);
                    entries::poll_extended(self.raw.as_ptr().cast(), from_driver, |mut entry| {
                        if from_driver != fields {
                            device.add_wall_clock(&mut entry.report);
                            entry.report.keep_only(fields);
                        }
                        each(entry)
                    })
                }
            }
        };
        polled.map_err(|error| self.lost("poll", error))
    }

    fn arm(&self) -> Result<()> {
        self.wake_up.reset();
        // If there is no event to take, the queue is still armed from the last time.
        if self.armed.load(Ordering::Relaxed) && !self.take_event()? {
            return Ok(());
        }
        self.armed.store(true, Ordering::Relaxed);
        // SAFETY: the queue is live. Solicited-only arming would miss errors on some devices.
        status(unsafe { (self.request_event)(self.raw.as_ptr(), 0) })
            .map_err(|error| self.lost("arm", error))
    }

    fn descriptor(&self) -> BorrowedFd<'_> {
        self.wake_up.as_fd()
    }

    fn wake(&self) {
        self.wake_up.signal();
    }

    fn on_fatal_error(&self, handler: FatalErrorHandler) -> Result<()> {
        let (device, address) = (&self.channel.device, self.raw.addr().get());
        device.events.watch_completion_queue(address, handler, device.event_descriptor())
    }
}
