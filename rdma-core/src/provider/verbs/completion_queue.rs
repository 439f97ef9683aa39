//! A completion queue with its channel.

#![allow(unsafe_code)]

use std::io;
use std::mem::MaybeUninit;
use std::os::fd::BorrowedFd;
use std::ptr::{self, NonNull};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use super::abi::*;
use super::{Device, created, locking_error, set_nonblocking, status, warn_if_leaked};
use crate::provider::{POLL_BATCH, RawCompletion};
use crate::queue::WorkId;
use crate::{Error, ErrorKind, Result, Status};

struct Channel {
    raw: NonNull<ibv_comp_channel>,
    device: Arc<Device>,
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
    poll: PollCq,
    request_event: ReqNotifyCq,
    /// An event has been asked for and not taken. There is never more than one.
    armed: AtomicBool,
    channel: Channel,
}

// SAFETY: libibverbs' calls are thread-safe.
unsafe impl Send for CompletionQueue {}
// SAFETY: as above.
unsafe impl Sync for CompletionQueue {}

impl CompletionQueue {
    pub fn new(device: &Arc<Device>, capacity: usize) -> Result<Arc<Self>> {
        let (verbs, context, name) = (device.verbs, device.context.as_ptr(), &device.name);
        let poll = device.operation(|context| context.poll_cq)?;
        let request_event = device.operation(|context| context.req_notify_cq)?;
        // SAFETY: the context is open.
        let raw =
            created(unsafe { (verbs.ibv_create_comp_channel)(context) }).map_err(|error| {
                Error::os(format_args!("make a completion channel on {name}"), error)
            })?;
        let channel = Channel { raw, device: device.clone() };
        // SAFETY: the context and its channel are live.
        let raw = created(unsafe {
            (verbs.ibv_create_cq)(context, capacity as i32, ptr::null_mut(), raw.as_ptr(), 0)
        })
        .map_err(|error| {
            locking_error(format_args!("make a completion queue of {capacity} on {name}"), error)
        })?;
        let queue = Self { raw, poll, request_event, armed: AtomicBool::new(false), channel };
        set_nonblocking(queue.descriptor())?;
        Ok(Arc::new(queue))
    }

    #[inline]
    pub fn poll(&self, mut each: impl FnMut(RawCompletion)) -> Result<usize> {
        let mut entries = MaybeUninit::<[ibv_wc; POLL_BATCH]>::uninit();
        let entries = entries.as_mut_ptr().cast::<ibv_wc>();
        // SAFETY: the queue is live, and there is room for as many entries as it is told.
        let count = unsafe { (self.poll)(self.raw.as_ptr(), POLL_BATCH as i32, entries) };
        let count = usize::try_from(count)
            .map_err(|_| self.lost("poll", io::Error::other(format!("status {count}"))))?
            .min(POLL_BATCH);
        for index in 0..count {
            // SAFETY: the poll has filled in this entry.
            each(unsafe { translate(entries.add(index)) });
        }
        Ok(count)
    }

    pub fn arm(&self) -> Result<()> {
        // With no event to take, the last request still stands.
        if self.armed.load(Ordering::Relaxed) && !self.take_event()? {
            return Ok(());
        }
        self.armed.store(true, Ordering::Relaxed);
        // SAFETY: the queue is live. Solicited-only arming would miss errors on some devices.
        status(unsafe { (self.request_event)(self.raw.as_ptr(), 0) })
            .map_err(|error| self.lost("arm", error))
    }

    /// Acknowledges at once: destroying the queue waits for ever for an unacknowledged event.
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

    pub fn descriptor(&self) -> BorrowedFd<'_> {
        // SAFETY: the channel is live and keeps its descriptor open.
        unsafe { BorrowedFd::borrow_raw(self.channel.raw.as_ref().fd) }
    }

    #[cold]
    fn lost(&self, action: &str, error: io::Error) -> Error {
        let name = &self.channel.device.name;
        let message = format!(
            "cannot {action} a completion queue: {error}; {name} has failed or was removed"
        );
        Error::with_source(ErrorKind::DeviceLost, message, error)
    }
}

/// # Safety
///
/// `ibv_poll_cq` must have filled in the entry.
#[inline]
unsafe fn translate(entry: *const ibv_wc) -> RawCompletion {
    // SAFETY: a field is read only when those before it say that the provider has set it.
    unsafe {
        let status = Status::new((*entry).status.try_into().unwrap_or(u8::MAX));
        let mut completion = RawCompletion::of(WorkId((*entry).wr_id), status);
        if status == Status::SUCCESS && (*entry).opcode & IBV_WC_RECV != 0 {
            completion.len = (*entry).byte_len;
            completion.remote_write = (*entry).opcode == IBV_WC_RECV_RDMA_WITH_IMM;
            if (*entry).wc_flags & IBV_WC_WITH_IMM != 0 {
                completion.immediate = Some(u32::from_be((*entry).imm_data));
            }
        }
        completion
    }
}

impl Drop for CompletionQueue {
    fn drop(&mut self) {
        // SAFETY: the queue is live and is not used again. Its queue pairs held it, and are gone.
        let destroyed = unsafe { (self.channel.device.verbs.ibv_destroy_cq)(self.raw.as_ptr()) };
        warn_if_leaked("a completion queue", destroyed);
    }
}
