//! Passes packets to the three protocols, and collects what they have to send.

use std::net::SocketAddr;
use std::time::Instant;

use super::cm::ConnectionManager;
use super::deadline::earliest;
use super::output::{Output, Reset};
use super::packet::{Packet, SocketBuffers};
use super::rc::{Fault, Scheduler};
use super::send_batch::SendBatch;
use super::stats::Counter;
use super::ud::DatagramPairs;
use crate::wire::cm::Message;
use crate::wire::mad::GSI_Q_KEY;
use crate::wire::roce::{GSI, Header, Operation};
use crate::work::Reason;

/// Any number of queue pairs and handshakes, which one thread at a time works on.
pub(crate) struct Engine {
    pub rc: Scheduler,
    pub ud: DatagramPairs,
    pub cm: ConnectionManager,
    pub output: Output,
}

impl Engine {
    pub fn new(buffers: SocketBuffers) -> Self {
        let (ud, cm, output) = Default::default();
        Self { rc: Scheduler::new(buffers), ud, cm, output }
    }

    /// Processes a packet, or says why it was dropped.
    #[inline]
    pub fn receive(&mut self, packet: &Packet<'_>, now: Instant) -> Result<(), Counter> {
        let earlier = self.output.completions.len();
        match packet.header.operation {
            Operation::Datagram { q_key: GSI_Q_KEY, .. } if packet.header.destination == GSI => {
                let message = Message::parse(packet.payload).ok_or(Counter::Corrupt)?;
                let disconnected = self.cm.receive(packet.arrival.flow, message, now)?;
                self.output.disconnected.extend(disconnected);
            }
            Operation::Datagram { .. } => self.ud.receive(packet, &mut self.output)?,
            Operation::Reset => self.output.resets.push(Reset {
                remote: packet.arrival.flow.remote,
                remote_number: packet.header.destination,
                psn: packet.header.psn,
            }),
            _ => self.rc.receive(packet, &mut self.output, now)?,
        }
        if let Some(timestamp) = packet.arrival.timestamp {
            let caused = &mut self.output.completions[earlier..];
            caused.iter_mut().for_each(|completion| completion.report.set_ticks(timestamp));
        }
        Ok(())
    }

    /// Like [`receive`](Self::receive), for a packet that is for no other engine's queue pair.
    pub fn receive_unclaimed(&mut self, packet: &Packet<'_>, now: Instant) -> Result<(), Counter> {
        let Header { accepts_reset, operation, .. } = packet.header;
        self.receive(packet, now).inspect_err(|_| {
            if accepts_reset && operation.is_request() {
                self.cm.reset(packet, now);
            }
        })
    }

    /// The network could not deliver a packet to `remote`, and gave `errno` as the reason.
    pub fn undeliverable(&mut self, remote: SocketAddr, errno: i32) {
        use libc::{EACCES, ECONNREFUSED, EHOSTUNREACH, EMSGSIZE, ENETUNREACH};
        // Any other error may be temporary, so a connection retries until its peer timeout.
        match errno {
            ECONNREFUSED => {
                self.rc.fail_towards(
                    remote,
                    Fault::peer_lost(Reason::PortClosed),
                    &mut self.output,
                );
            }
            EMSGSIZE => self.rc.on_packet_too_large(remote, &mut self.output),
            _ => {}
        }
        if matches!(errno, ECONNREFUSED | EHOSTUNREACH | ENETUNREACH | EACCES) {
            self.cm.undeliverable(remote, errno);
        }
    }

    /// Acts on the timers that have expired, and adds packets to `batch` until it is full or there
    /// is nothing more to send.
    #[inline]
    pub fn transmit(&mut self, batch: &mut SendBatch, now: Instant) {
        // Connections come first, so that a disconnect cannot overtake their acknowledgements.
        self.rc.transmit(batch, &mut self.output, now);
        self.cm.transmit(batch, now);
        self.ud.transmit(batch, &mut self.output);
    }

    /// When [`transmit`](Self::transmit) must next be called, even if nothing else happens.
    #[inline]
    pub fn deadline(&self) -> Option<Instant> {
        earliest(self.rc.deadline(), self.cm.deadline())
    }
}
