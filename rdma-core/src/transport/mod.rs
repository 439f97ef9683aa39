//! The RoCE v2 protocol for one UDP port. Packets and the time go in; packets, completions, events
//! and the next deadline come out.

mod cm;
#[cfg(any(test, fuzzing))]
pub(crate) mod fuzzing;
mod rc;
mod receive_queue;
mod regions;
mod scatter_gather;
mod send_batch;
#[cfg(test)]
mod simulation;
mod stats;
mod ud;

use std::collections::HashMap;
use std::hash::{BuildHasher, Hash};
use std::io;
use std::net::SocketAddr;
use std::time::Instant;

pub(crate) use cm::{EMBEDDED_GUID_PREFIX, Handshakes, LinkNews, News};
pub(crate) use rc::queue_pair::{Fault, PairSettings, Retries};
pub(crate) use rc::requester::SendWork;
pub(crate) use rc::scheduler::Transport;
pub(crate) use receive_queue::{Receives, SharedReceives};
pub(crate) use regions::{KeyTable, Registration};
pub(crate) use send_batch::{Batch, Outbox};
pub(crate) use stats::Setbacks;
pub(crate) use ud::{DatagramSettings, DatagramWork, Datagrams};

use self::stats::Setback;
use crate::log;
use crate::wire::cm::Message;
use crate::wire::icrc;
use crate::wire::mad::GSI_Q_KEY;
use crate::wire::roce::{Header, Operation};
use crate::work::{RawCompletion, Reason};

/// The queue pair that management datagrams go to.
const GSI: u32 = 1;

/// The two ends of a packet, and its traffic class.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Flow {
    pub local: SocketAddr,
    pub remote: SocketAddr,
    /// The IP type of service. It is not read from packets that arrive, which have 0 here.
    pub traffic_class: u8,
}

impl Flow {
    pub fn new(local: SocketAddr, remote: SocketAddr) -> Self {
        Self { local, remote, traffic_class: 0 }
    }
}

/// How a packet came in.
#[derive(Clone, Copy)]
pub(crate) struct Arrival<'a> {
    pub flow: &'a Flow,
    /// Its place among the packets that arrived as one.
    pub position: u16,
    /// The kernel's time of arrival, if it was asked for.
    pub stamp: Option<u64>,
}

/// Takes a queue pair's completions.
pub(crate) trait Sink {
    fn complete(&self, completion: RawCompletion);

    /// The queue pair has failed, and may have had no request to say so.
    fn failed_silently(&self, _number: u32) {}
}

/// Dates the completions that one packet causes.
struct Stamped<'a, S>(&'a S, Option<u64>);

impl<S: Sink> Sink for Stamped<'_, S> {
    #[inline]
    fn complete(&self, mut completion: RawCompletion) {
        if let Some(stamp) = self.1 {
            completion.report.set_ticks(stamp);
        }
        self.0.complete(completion);
    }
}

/// Gives back the room that a crowd, or a flood, has left in `table`.
pub(crate) fn trim<K: Eq + Hash, V, S: BuildHasher>(table: &mut HashMap<K, V, S>) {
    if table.capacity() > 8 * table.len().max(4) {
        table.shrink_to(2 * table.len());
    }
}

pub(crate) struct Engine<S> {
    pub transport: Transport<S>,
    pub datagrams: Datagrams<S>,
    pub handshakes: Handshakes,
    /// Counts the packets that no queue pair answers for.
    setbacks: &'static Setbacks,
}

impl<S: Sink> Engine<S> {
    /// `local_buffer` is the size of the socket's receive buffer.
    pub fn new(local_buffer: usize, setbacks: &'static Setbacks) -> Self {
        let (datagrams, handshakes) = (Datagrams::new(), Handshakes::default());
        Self { transport: Transport::new(local_buffer), datagrams, handshakes, setbacks }
    }

    #[cfg(any(test, fuzzing))]
    fn for_tests(local_buffer: usize) -> Self {
        static UNREAD: Setbacks = Setbacks::new(None);
        Self::new(local_buffer, &UNREAD)
    }

    #[inline]
    pub fn receive(&mut self, arrival: Arrival<'_>, datagram: &[u8], now: Instant) {
        if let Err(why) = self.dispatch(arrival, datagram, now) {
            log::trace!(from = %arrival.flow.remote, len = datagram.len(), ?why, "dropped");
            self.setbacks.count(why);
        }
    }

    #[inline]
    fn dispatch(
        &mut self,
        arrival: Arrival<'_>,
        datagram: &[u8],
        now: Instant,
    ) -> Result<(), Setback> {
        let Arrival { flow, position, .. } = arrival;
        let packet = icrc::verify(flow.remote, flow.local, position, datagram);
        let (header, payload) = packet.and_then(Header::parse).ok_or(Setback::Corrupt)?;
        match header.operation {
            Operation::Datagram { q_key: GSI_Q_KEY, .. } if header.destination == GSI => {
                let message = Message::parse(payload).ok_or(Setback::Corrupt)?;
                if let Some(number) = self.handshakes.receive(flow, message, now)? {
                    self.transport.fail(number, Fault::flush(Reason::PeerDisconnected));
                }
                Ok(())
            }
            Operation::Datagram { .. } => self.datagrams.receive(arrival, &header, payload),
            _ => self.transport.receive(arrival, &header, payload, now),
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
        self.transport.transmit(outbox, now)
            || self.handshakes.transmit(outbox, now)
            || self.datagrams.transmit(outbox)
    }

    /// When [`transmit`](Self::transmit) next has a timer to act on.
    #[inline]
    pub fn deadline(&self) -> Option<Instant> {
        self.transport.deadline().into_iter().chain(self.handshakes.deadline()).min()
    }
}
