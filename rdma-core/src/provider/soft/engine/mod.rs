//! The RoCE v2 protocol for one UDP port. Packets and the time go in; packets, completions, events
//! and the next deadline come out.

mod handshake;
mod outbox;
mod pacing;
mod pair;
mod requester;
mod responder;
#[cfg(test)]
mod simulation;
mod spans;
mod transport;

use std::io;
use std::net::SocketAddr;
use std::time::Instant;

pub(super) use handshake::{EMBEDDED_GUID_PREFIX, Handshakes, LinkNews, News};
pub(super) use outbox::{Batch, Outbox};
pub(super) use pair::{Fault, PairSettings};
pub(super) use requester::SendWork;
pub(super) use transport::Transport;

use crate::provider::RawCompletion;
use crate::wire::mad::GSI_QKEY;
use crate::wire::roce::{Header, Operation};
use crate::wire::{cm, icrc};
use crate::work::Reason;

/// The queue pair that management datagrams go to.
const GSI: u32 = 1;

/// The two ends of a packet.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Flow {
    pub local: SocketAddr,
    pub remote: SocketAddr,
}

/// Takes a queue pair's completions.
pub(super) trait Sink {
    fn complete(&self, completion: RawCompletion);
}

pub(super) struct Engine<S> {
    pub transport: Transport<S>,
    pub handshakes: Handshakes,
}

impl<S: Sink> Engine<S> {
    /// `local_buffer` is the size of the socket's receive buffer.
    pub fn new(local_buffer: usize) -> Self {
        Self { transport: Transport::new(local_buffer), handshakes: Handshakes::default() }
    }

    /// Takes in the datagram that was number `position` of those that arrived as one.
    #[inline]
    pub fn receive(&mut self, flow: &Flow, position: u16, datagram: &[u8], now: Instant) {
        let packet = icrc::verify(flow.remote, flow.local, position, datagram);
        let Some((header, payload)) = packet.and_then(Header::parse) else {
            tracing::trace!(from = %flow.remote, len = datagram.len(), "not a valid RoCE packet");
            return;
        };
        match header.operation {
            Operation::Datagram { qkey: GSI_QKEY, .. } if header.destination == GSI => {
                let message = cm::Message::parse(payload);
                let ended = message.and_then(|message| self.handshakes.receive(flow, message, now));
                if let Some(number) = ended {
                    self.transport.fail(number, Fault::flush(Reason::PeerDisconnected));
                }
            }
            Operation::Datagram { .. } => {}
            _ => self.transport.receive(flow.remote, &header, payload, now),
        }
    }

    /// The network could not deliver something to `remote`.
    pub fn undeliverable(&mut self, remote: SocketAddr, error: &io::Error) {
        let Some(code) = error.raw_os_error() else { return };
        // Other errors can pass, so connections ride them out for as long as they are patient.
        match code {
            libc::ECONNREFUSED => {
                self.transport.fail_towards(remote, Fault::lost(Reason::PortClosed))
            }
            libc::EMSGSIZE => {
                self.transport.fail_towards(remote, Fault::lost(Reason::PacketTooLarge))
            }
            _ => {}
        }
        if matches!(
            code,
            libc::ECONNREFUSED | libc::EHOSTUNREACH | libc::ENETUNREACH | libc::EACCES
        ) {
            self.handshakes.undeliverable(remote, code);
        }
    }

    /// Acts on timers and fills the outbox. Returns whether there is more to send.
    #[inline]
    pub fn transmit(&mut self, outbox: &mut Outbox, now: Instant) -> bool {
        // Acknowledgements first: a disconnect must not overtake them.
        self.transport.transmit(outbox, now) || self.handshakes.transmit(outbox, now)
    }

    /// When [`transmit`](Self::transmit) next has a timer to act on.
    #[inline]
    pub fn deadline(&self) -> Option<Instant> {
        self.transport.deadline().into_iter().chain(self.handshakes.deadline()).min()
    }
}
