//! One queue pair's end of a channel: a requester, a responder, and their common state.

use super::requester::{Requester, Sent};
use super::responder::{Placed, Refusal, Responder};
use super::ring::{Payload, RingMemory, Writer};
use super::settings::PairSettings;
use crate::options::QueuePairOptions;
use crate::transport::output::Output;
use crate::transport::rc::Fault;
use crate::transport::stats::Counter;
use crate::wire::shm::{Header, SHARES_RECEIVES, kind};
use crate::work::{Reason, Status};

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum State {
    /// This end has sent `JOIN`. Nothing is posted or served until the answer.
    Joining,
    Open,
    /// The peer's queue pair has ended. This one fails with its next request.
    PeerClosed,
    Failed(Fault),
}

/// Why a channel must end: the status that the peer is told, if any, and this end's fault.
pub(super) type Ending = (Option<Status>, Fault);

pub(super) struct Channel {
    pub settings: PairSettings,
    pub state: State,
    pub requester: Requester,
    pub responder: Responder,
    /// Whether the channel is in the engine's list of those with something to send.
    pub is_ready: bool,
}

impl Channel {
    pub fn new(settings: PairSettings, state: State) -> Self {
        let PairSettings { local, read_depth, .. } = &settings;
        let [sends, receives, reads] =
            [local.send_depth, local.receive_depth, QueuePairOptions::MAX_READS.into()]
                .map(|limit| local.reserved(limit));
        let requester = Requester::new(sends, local.max_segments, *read_depth);
        let responder = Responder::new(receives, local.max_segments, reads);
        Self { settings, state, requester, responder, is_ready: false }
    }

    /// This end's `JOIN` or `ACCEPT`, without what is particular to each.
    pub fn greeting(&self, kind: u8, id: u32) -> Header {
        let flags = self.settings.local.shared_receives.as_ref().map_or(0, |_| SHARES_RECEIVES);
        Header { flags, ..Header::new(kind, id) }
    }

    /// Opens the channel, given the flags of the peer's `JOIN` or `ACCEPT`.
    pub fn open(&mut self, flags: u8) {
        self.state = State::Open;
        if flags & SHARES_RECEIVES != 0 {
            self.requester.do_without_credits();
        }
    }

    /// Whether the peer is waiting for something that this end can send, or the other way round.
    /// An acknowledgement alone does not count.
    #[inline]
    pub fn has_urgent_records(&self) -> bool {
        self.requester.has_unsent()
            || self.responder.has_responses()
            || self.responder.owes_credits()
    }

    /// Takes a record for an open channel.
    #[inline]
    pub fn on_record<M: RingMemory>(
        &mut self,
        header: &Header,
        payload: Payload<'_, M>,
        output: &mut Output,
    ) -> Result<Placed, Ending> {
        let Self { settings, requester, responder, .. } = self;
        let done = &mut output.completions;
        requester.on_counts(header, done).map_err(|fault| (None, fault))?;
        match header.kind {
            kind::SEND | kind::WRITE | kind::READ | kind::FETCH_ADD | kind::COMPARE_SWAP => {
                return responder.on_request(settings, header, payload, done).map_err(refuse);
            }
            kind::READ_RESPONSE | kind::ATOMIC_RESPONSE => {
                requester.on_response(header, payload, done).map_err(|fault| (None, fault))?;
            }
            kind::BLOCKED => responder.on_peer_blocked(),
            kind::RESEND => {
                settings.local.stats.count(Counter::RnrWait);
                requester.on_resend();
            }
            kind::CLOSE => return self.on_close(header.immediate).map(|()| Placed::Nothing),
            _ => {}
        }
        Ok(Placed::Nothing)
    }

    #[cold]
    fn on_close(&mut self, status: u32) -> Result<(), Ending> {
        self.state = State::PeerClosed;
        let is_status = |known: &Status| u32::from(known.code()) == status;
        let refusal = [Status::REMOTE_ACCESS_ERROR, Status::REMOTE_INVALID_REQUEST];
        let fault = match refusal.into_iter().find(is_status) {
            Some(status) if self.requester.is_busy() => Fault::of_send(status),
            _ if self.settings.is_managed => Fault::flush(Reason::PeerDisconnected),
            _ if self.requester.is_busy() => Fault::peer_lost(Reason::Unstated),
            _ => return Ok(()),
        };
        Err((None, fault))
    }

    /// Sends records until the channel has had its share of the ring, in which case it returns
    /// [`Sent::Record`]. Requests and responses take turns, so that neither starves the other.
    #[inline]
    pub fn transmit<M: RingMemory>(
        &mut self,
        id: u32,
        writer: &mut Writer<M>,
    ) -> Result<Sent, Ending> {
        let Self { settings, requester, responder, .. } = self;
        let (header, start) = (responder.header(id), writer.written());
        let sent = loop {
            let response = match responder.has_responses() {
                true => responder.transmit(settings, header, writer).map_err(refuse)?,
                false => Sent::Nothing,
            };
            let request =
                requester.transmit(header, writer, || settings.local.stats.count(Counter::RnrWait));
            match (response, request) {
                (Sent::NoRoom, _) | (_, Sent::NoRoom) => break Sent::NoRoom,
                (Sent::Nothing, Sent::Nothing) => break Sent::Nothing,
                _ if writer.written() - start >= M::MAX_PAYLOAD as u64 => break Sent::Record,
                _ => {}
            }
        };
        if writer.written() == start && responder.owes_ack() {
            if !writer.has_room(0) {
                return Ok(Sent::NoRoom);
            }
            writer.push(Header { kind: kind::ACK, ..header });
        }
        if writer.written() != start {
            responder.on_reported();
        }
        Ok(sent)
    }

    /// Enters the error state, and completes everything that is posted.
    #[cold]
    pub fn fail(&mut self, fault: Fault, output: &mut Output) {
        self.state = State::Failed(fault);
        let done = &mut output.completions;
        // The completion that tells the cause comes first, whichever queue it is from.
        if fault.receive != Status::FLUSHED {
            self.responder.flush(fault.receive, fault.reason, done);
        }
        self.requester.flush(fault.send, fault.reason, done);
        self.responder.flush(fault.receive, fault.reason, done);
    }
}

fn refuse(Refusal(status, fault): Refusal) -> Ending {
    (Some(status), fault)
}
