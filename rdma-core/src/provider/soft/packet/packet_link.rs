//! Moves frames between a packet socket and one queue's requests.
//!
//! There is no protocol here, and the socket belongs to this one queue. So the lock is held across
//! the socket's calls, where it guards the staging buffers and keeps the frames in order.

use std::io;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::{Arc, Mutex};

use arrayvec::ArrayVec;

use super::socket::{Frame, PacketSocket};
use crate::buffer::Span;
use crate::options::FrameOptions;
use crate::provider::api::POLL_BATCH;
use crate::provider::soft::link::{CompletionRing, Link, PollMode, Polled};
use crate::sync::lock;
use crate::transport::ReceiveQueue;
use crate::work::{RawCompletion, Reason, Report, Status, VlanTag, WorkId};

/// Offloads merge frames up to 64 KiB of IP packet.
const LONGEST_FRAME: usize = 64 * 1024 + 64;
/// A VLAN tag follows the two MAC addresses.
const TAG_OFFSET: usize = 12;

pub(crate) struct PacketLink {
    pub socket: PacketSocket,
    strips_cvlan: bool,
    ring: Arc<CompletionRing>,
    state: Mutex<State>,
}

struct State {
    receives: ReceiveQueue,
    incoming: Vec<u8>,
    outgoing: Vec<u8>,
    /// `Some` in the error state.
    failure: Option<Reason>,
    /// Completions have been pushed since the lock was taken.
    has_completed: bool,
}

impl PacketLink {
    pub fn new(socket: PacketSocket, ring: &Arc<CompletionRing>, options: &FrameOptions) -> Self {
        let state = Mutex::new(State {
            receives: ReceiveQueue::new(options.pair.receive_depth, options.pair.max_segments),
            incoming: vec![0; LONGEST_FRAME],
            outgoing: Vec::new(),
            failure: None,
            has_completed: false,
        });
        Self { socket, strips_cvlan: options.strip_cvlan, ring: ring.clone(), state }
    }

    /// Sends frames, each given by its id, whether it is signalled, and its buffers. Those after a
    /// failure are not sent, and share its status.
    pub fn send(&self, frames: impl Iterator<Item = (WorkId, bool, impl Iterator<Item = Span>)>) {
        self.locked(|state| {
            let mut status = state.failure.map_or(Status::SUCCESS, |_| Status::FLUSHED);
            for (id, signalled, spans) in frames {
                let is_sent = status == Status::SUCCESS;
                if is_sent {
                    status = self.send_one(state, spans);
                }
                if signalled || (is_sent && status != Status::SUCCESS) {
                    self.push(state, id, Report::new(status));
                }
            }
        });
    }

    pub fn post_receive(&self, id: WorkId, spans: impl Iterator<Item = Span>) {
        self.locked(|state| {
            if state.failure.is_some() {
                return self.push(state, id, Report::new(Status::FLUSHED));
            }
            state.receives.push(id, spans);
            // A frame that has been waiting for a receive raises no new event.
            if state.receives.len() == 1 {
                self.receive_one(state);
            }
        });
    }

    pub fn fail(&self) {
        self.locked(|state| self.enter_error_state(state, Reason::Unstated));
    }

    /// Runs `action` under the lock, and then wakes a sleeper for its completions.
    fn locked<R>(&self, action: impl FnOnce(&mut State) -> R) -> R {
        let mut state = lock(&self.state);
        let result = action(&mut state);
        let has_completed = std::mem::take(&mut state.has_completed);
        drop(state);
        if has_completed {
            self.ring.notify();
        }
        result
    }

    fn push(&self, state: &mut State, id: WorkId, report: Report) {
        let reason = state.failure.unwrap_or(Reason::Unstated);
        self.ring
            .push(RawCompletion { reason, ..RawCompletion::new(id, report) }, self.ring.time());
        state.has_completed = true;
    }

    fn enter_error_state(&self, state: &mut State, reason: Reason) {
        state.failure.get_or_insert(reason);
        while let Some(id) = state.receives.pop() {
            self.push(state, id, Report::new(Status::FLUSHED));
        }
        let _ = self.socket.accept(Some(&[]));
    }

    fn send_one(&self, state: &mut State, spans: impl Iterator<Item = Span>) -> Status {
        state.outgoing.clear();
        spans.for_each(|span| span.append_to(&mut state.outgoing));
        match self.socket.send(&state.outgoing).map_err(|error| error.raw_os_error()) {
            Ok(()) => Status::SUCCESS,
            Err(Some(libc::EMSGSIZE)) => Status::LOCAL_LENGTH_ERROR,
            Err(Some(libc::ENETDOWN | libc::ENXIO)) => {
                self.enter_error_state(state, Reason::InterfaceDown);
                Status::FLUSHED
            }
            Err(_) => Status::LOCAL_OPERATION_ERROR,
        }
    }

    /// Moves a frame into a receive. Returns false unless there is one of each.
    fn receive_one(&self, state: &mut State) -> bool {
        if state.receives.is_empty() {
            return false;
        }
        let frame = match self.socket.receive(&mut state.incoming) {
            Ok(frame) => frame,
            Err(error) => {
                if error.raw_os_error() == Some(libc::ENETDOWN) {
                    self.enter_error_state(state, Reason::InterfaceDown);
                }
                return false;
            }
        };
        let report = self.fill(state, frame).unwrap_or(Report::new(Status::LOCAL_LENGTH_ERROR));
        state.receives.pop().map(|id| self.push(state, id, report)).is_some()
    }

    /// Copies the frame into the oldest receive, if it fits. The kernel has taken any outer tag
    /// off, so one that should stay is put back.
    fn fill(&self, State { receives, incoming, .. }: &State, frame: Frame) -> Option<Report> {
        let (addresses, rest) = incoming.get(..frame.len)?.split_at_checked(TAG_OFFSET)?;
        let stripped =
            frame.tag.filter(|&(kind, _)| self.strips_cvlan && kind == VlanTag::ETHER_TYPE);
        let kept = frame.tag.filter(|_| stripped.is_none());
        let kept = kept.map(|(kind, tci)| (u32::from(kind) << 16 | u32::from(tci)).to_be_bytes());
        let mut len = 0;
        for part in [addresses, kept.as_ref().map_or(&[], |tag| tag), rest] {
            len += receives.fill(len, part).then_some(part.len())?;
        }
        let mut report = Report::received(0, len as u32, None, false);
        stripped.inspect(|&(_, tci)| report.set_cvlan(VlanTag::from_tci(tci)));
        frame.timestamp.inspect(|&timestamp| report.set_ticks(timestamp));
        Some(report)
    }
}

impl Link for PacketLink {
    fn poll(&self, _: PollMode) -> Polled {
        match self.locked(|state| (0..POLL_BATCH).take_while(|_| self.receive_one(state)).count()) {
            0 => Polled::Nothing,
            POLL_BATCH => Polled::Partly,
            _ => Polled::Everything,
        }
    }

    fn descriptors(&self) -> ArrayVec<BorrowedFd<'_>, 2> {
        ArrayVec::from_iter([self.socket.as_fd()])
    }

    /// A packet socket is always made with timestamps.
    fn enable_timestamps(&self) -> io::Result<()> {
        Ok(())
    }
}
