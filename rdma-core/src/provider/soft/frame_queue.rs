//! An embedded raw packet queue pair or work queue, on a packet socket.

#![allow(unsafe_code)]

use std::io;
use std::os::fd::{AsFd, BorrowedFd};
use std::ptr::NonNull;
use std::sync::{Arc, Mutex};

use arrayvec::ArrayVec;

use super::completion_queue::{Entries, Feed, Found, Poller};
use super::packet::{Frame, PacketSocket};
use super::posting::{each_of, spans_of};
use super::{CompletionQueue, device};
use crate::error::{Error, ErrorKind, Result};
use crate::host;
use crate::options::FrameOptions;
use crate::provider::api::{POLL_BATCH, PostError};
use crate::sync::lock;
use crate::transport::{Receives, Sink};
use crate::work::{Posted, RawCompletion, Reason, Report, Request, Status, VlanTag, WorkId};

/// Offloads merge frames up to 64 KiB of IP packet.
const LONGEST_FRAME: usize = 64 * 1024 + 64;
/// A tag follows the two addresses.
const TAG_OFFSET: usize = 12;

pub(crate) struct FrameQueue {
    tap: Arc<Tap>,
    queue: Arc<CompletionQueue>,
}

struct Tap {
    socket: PacketSocket,
    strips: bool,
    entries: Arc<Entries>,
    state: Mutex<State>,
}

struct State {
    receives: Receives,
    incoming: Vec<u8>,
    outgoing: Vec<u8>,
    failure: Option<Reason>,
}

fn interface_of(options: &FrameOptions) -> Result<&str> {
    let missing = "the embedded provider takes frames from a network interface; name one";
    options.interface.as_deref().ok_or_else(|| Error::invalid(missing))
}

fn socket_error(interface: &str, error: io::Error) -> Error {
    let (kind, remedy) = match error.raw_os_error() {
        Some(libc::EPERM) => (
            ErrorKind::PermissionDenied,
            "that needs CAP_NET_RAW, so run as root or grant it with `setcap`",
        ),
        Some(libc::ENETDOWN) => (ErrorKind::NoDevice, "bring it up with `ip link set`"),
        _ => return Error::os(format_args!("take frames from {interface:?}"), error),
    };
    let message = format!("cannot take frames from {interface:?}: {error}; {remedy}");
    Error::with_os_error(kind, message, error)
}

impl FrameQueue {
    pub(super) fn raw_packet(queue: &Arc<CompletionQueue>, options: &FrameOptions) -> Result<Self> {
        let mut pair = Self::work(queue, options)?;
        pair.accept(options).inspect_err(|_| pair.destroy())?;
        Ok(pair)
    }

    pub(super) fn work(queue: &Arc<CompletionQueue>, options: &FrameOptions) -> Result<Self> {
        device::check_port(&options.pair)?;
        let interface = interface_of(options)?;
        let socket = PacketSocket::bind(host::interface_index(interface)?)
            .map_err(|error| socket_error(interface, error))?;
        let state = Mutex::new(State {
            receives: Receives::new(options.pair.receive_depth, options.pair.max_segments),
            incoming: vec![0; LONGEST_FRAME],
            outgoing: Vec::new(),
            failure: None,
        });
        let entries = queue.entries.clone();
        let tap = Arc::new(Tap { socket, strips: options.strip_cvlan, entries, state });
        queue.attach(&tap)?;
        Ok(Self { tap, queue: queue.clone() })
    }

    /// All join before any takes a frame, or each would get its own copy.
    pub(super) fn spread(queues: &[&Self], options: &FrameOptions) -> Result<()> {
        let interface = interface_of(options)?;
        let join = |group, queue: &&Self| queue.tap.socket.share(group).map(Some);
        queues.iter().try_fold(None, join).map_err(|error| socket_error(interface, error))?;
        queues.iter().try_for_each(|queue| queue.accept(options))
    }

    fn accept(&self, options: &FrameOptions) -> Result<()> {
        let destinations = (!options.everything).then_some(&options.destinations[..]);
        let interface = interface_of(options)?;
        self.tap.socket.accept(destinations).map_err(|error| socket_error(interface, error))
    }

    /// # Safety
    ///
    /// See [`crate::provider::api::QueuePair::post_send`].
    pub(super) unsafe fn post_send(&self, requests: NonNull<[Request]>, id: WorkId) -> Posted {
        let tap = &*self.tap;
        let state = &mut *lock(&tap.state);
        let mut status = state.failure.map_or(Status::SUCCESS, |_| Status::FLUSHED);
        // SAFETY: the caller lends the requests, and each is copied before the last completes.
        for (_, id, signalled, spans) in unsafe { each_of(requests, id) } {
            let was_sound = status == Status::SUCCESS;
            state.outgoing.clear();
            spans.filter(|_| was_sound).for_each(|span| span.append_to(&mut state.outgoing));
            if was_sound && let Err(error) = tap.socket.send(&state.outgoing) {
                status = match error.raw_os_error() {
                    Some(libc::EMSGSIZE) => Status::LOCAL_LENGTH_ERROR,
                    Some(libc::ENETDOWN | libc::ENXIO) => tap.fail(state, Reason::InterfaceDown),
                    _ => Status::LOCAL_OPERATION_ERROR,
                };
            }
            if signalled || (was_sound && status != Status::SUCCESS) {
                tap.complete(state, id, status);
            }
        }
        Posted::Now
    }

    /// # Safety
    ///
    /// See [`crate::provider::api::QueuePair::post_send`].
    pub(super) unsafe fn post_receive(
        &self,
        request: NonNull<Request>,
        id: WorkId,
    ) -> Result<(), PostError> {
        let state = &mut *lock(&self.tap.state);
        if state.failure.is_some() {
            self.tap.complete(state, id, Status::FLUSHED);
            return Ok(());
        }
        // SAFETY: the caller lends the buffers, and the request is read before it can complete.
        state.receives.push(id, unsafe { spans_of(request.as_ref()) });
        // A frame that has been waiting for a receive raises no new event.
        if state.receives.len() == 1 {
            self.tap.take_one(state);
        }
        Ok(())
    }

    pub(super) fn fail(&self) -> Result<()> {
        self.tap.fail(&mut lock(&self.tap.state), Reason::Unstated);
        Ok(())
    }

    pub(super) fn destroy(&mut self) {
        let _ = self.fail();
        self.queue.detach(&self.tap);
    }
}

impl Tap {
    fn complete(&self, state: &State, id: WorkId, status: Status) {
        let reason = state.failure.unwrap_or(Reason::Unstated);
        self.entries.complete(RawCompletion { reason, ..RawCompletion::of(id, status) });
    }

    fn fail(&self, state: &mut State, reason: Reason) -> Status {
        state.receives.flush(Status::FLUSHED, *state.failure.get_or_insert(reason), &self.entries);
        let _ = self.socket.accept(Some(&[]));
        Status::FLUSHED
    }

    /// Moves a frame into a receive, if there is one of each.
    fn take_one(&self, state: &mut State) -> bool {
        if state.receives.is_empty() {
            return false;
        }
        let frame = match self.socket.receive(&mut state.incoming) {
            Ok(frame) => frame,
            Err(error) => {
                if error.raw_os_error() == Some(libc::ENETDOWN) {
                    self.fail(state, Reason::InterfaceDown);
                }
                return false;
            }
        };
        let report = self.fill(state, frame).unwrap_or(Report::new(Status::LOCAL_LENGTH_ERROR));
        state
            .receives
            .pop()
            .map(|id| self.entries.complete(RawCompletion::new(id, report)))
            .is_some()
    }

    /// The kernel takes any outer tag off, so one that should stay is put back.
    fn fill(&self, State { receives, incoming, .. }: &State, frame: Frame) -> Option<Report> {
        let (addresses, rest) = incoming.get(..frame.len)?.split_at_checked(TAG_OFFSET)?;
        let stripped = frame.tag.filter(|&(kind, _)| self.strips && kind == VlanTag::ETHER_TYPE);
        let kept = frame.tag.filter(|_| stripped.is_none());
        let kept = kept.map(|(kind, tci)| (u32::from(kind) << 16 | u32::from(tci)).to_be_bytes());
        let mut len = 0;
        for part in [addresses, kept.as_ref().map_or(&[], |tag| tag), rest] {
            len += receives.fill(len, part).then_some(part.len())?;
        }
        let mut report = Report::received(0, len as u32, None, false);
        stripped.inspect(|&(_, tci)| report.set_cvlan(VlanTag::from_tci(tci)));
        frame.stamp.inspect(|&stamp| report.set_ticks(stamp));
        Some(report)
    }
}

impl Feed for Tap {
    fn poll(&self, _: Poller) -> Found {
        let state = &mut *lock(&self.state);
        match (0..POLL_BATCH).take_while(|_| self.take_one(state)).count() {
            0 => Found::Nothing,
            POLL_BATCH => Found::More,
            _ => Found::Some,
        }
    }

    fn descriptors(&self) -> ArrayVec<BorrowedFd<'_>, 2> {
        ArrayVec::from_iter([self.socket.as_fd()])
    }

    /// The socket always does.
    fn stamp_arrivals(&self) -> io::Result<()> {
        Ok(())
    }
}
