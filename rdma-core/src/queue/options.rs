//! The sizes and settings of a queue pair.

use std::time::Duration;

use crate::provider::MAX_SEGMENTS;
use crate::{Device, Error, Gid, Result};

/// How to make a [`QueuePair`](crate::QueuePair).
#[derive(Clone, Debug, PartialEq, Eq)]
#[must_use]
pub struct QueuePairOptions {
    pub(crate) send_depth: usize,
    pub(crate) receive_depth: usize,
    pub(crate) max_segments: usize,
    pub(crate) max_inline: usize,
    pub(crate) port: Option<u8>,
    pub(crate) gid: Option<Gid>,
    peer_timeout: Duration,
}

impl Default for QueuePairOptions {
    fn default() -> Self {
        Self {
            send_depth: 64,
            receive_depth: 64,
            max_segments: 1,
            max_inline: 64,
            port: None,
            gid: None,
            peer_timeout: Duration::from_secs(3),
        }
    }
}

impl QueuePairOptions {
    /// Soft-RoCE takes 7, the largest value, to mean for ever.
    pub(crate) const RETRIES: u8 = 6;
    /// Receiver-not-ready is back-pressure, so it is retried for ever.
    pub(crate) const RNR_RETRIES: u8 = 7;
    /// 0.32 ms, where the kernel's connection manager would choose 655 ms.
    pub(crate) const RNR_TIMER: u8 = 10;
    /// The most READs in flight in each direction.
    pub(crate) const MAX_READS: u8 = 16;
    const MAX_DEPTH: usize = (u16::MAX / 2) as usize;

    /// The defaults.
    pub fn new() -> Self {
        Self::default()
    }

    /// How many sends, writes and reads may be in flight; more wait their turn. 64 by default,
    /// at most 32,767.
    pub fn send_depth(self, send_depth: usize) -> Self {
        Self { send_depth, ..self }
    }

    /// How many receives may be posted or waiting to be taken. 64 by default, at most 32,767.
    pub fn receive_depth(self, receive_depth: usize) -> Self {
        Self { receive_depth, ..self }
    }

    /// How many buffers one request may gather or scatter. 1 by default.
    pub fn max_segments(self, max_segments: usize) -> Self {
        Self { max_segments, ..self }
    }

    /// Sends and writes up to this length travel inside the request, which saves an adapter one
    /// read of memory. 64 by default. A device that cannot do so much does none.
    pub fn max_inline(self, max_inline: usize) -> Self {
        Self { max_inline, ..self }
    }

    /// The device's port, from 1. By default the first active one.
    pub fn port(self, port: u8) -> Self {
        Self { port: Some(port), ..self }
    }

    /// The source GID for connecting by hand. By default an adapter takes its first RoCE v2 GID
    /// that is IPv4, else not link-local; the embedded provider takes 127.0.0.1.
    pub fn gid(self, gid: Gid) -> Self {
        Self { gid: Some(gid), ..self }
    }

    /// How long an unacknowledged request is retried before the peer counts as lost. 3 s by
    /// default. Devices count in powers of two, so it can take up to twice as long.
    pub fn peer_timeout(self, peer_timeout: Duration) -> Self {
        Self { peer_timeout, ..self }
    }

    /// The room that the queue pair reserves in its completion queue.
    pub fn room(&self) -> usize {
        self.send_depth.saturating_add(self.receive_depth)
    }

    /// The timeout of one try, as the exponent in 4.096 µs × 2^n.
    pub(crate) fn ack_timeout_code(&self) -> u8 {
        let units = self.peer_timeout.as_nanos().div_ceil(4096 * u128::from(Self::RETRIES + 1));
        // Zero would mean no timeout at all.
        units.next_power_of_two().ilog2().clamp(1, 31) as u8
    }

    /// How long all tries take together.
    pub(crate) fn patience(&self) -> Duration {
        Duration::from_nanos((4096 << self.ack_timeout_code()) * u64::from(Self::RETRIES + 1))
    }

    /// Refuses sizes that no device takes.
    pub fn check(&self) -> Result<()> {
        self.check_limits(Self::MAX_DEPTH, MAX_SEGMENTS, "any device")
    }

    pub(crate) fn check_for(&self, device: &Device) -> Result<()> {
        let depth = device.limits().queue_depth().min(Self::MAX_DEPTH);
        self.check_limits(depth, device.limits().segments(), device.name())
    }

    fn check_limits(&self, depth: usize, segments: usize, device: &str) -> Result<()> {
        for (name, value, limit) in [
            ("send_depth", self.send_depth, depth),
            ("receive_depth", self.receive_depth, depth),
            ("max_segments", self.max_segments, segments),
        ] {
            if !(1..=limit).contains(&value) {
                let message =
                    format!("`{name}` must be from 1 to {limit} on {device}, not {value}");
                return Err(Error::invalid(message));
            }
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_peer_timeout_rounds_up_and_never_becomes_infinite() {
        let with = |timeout| QueuePairOptions::new().peer_timeout(timeout);
        assert_eq!(QueuePairOptions::new().ack_timeout_code(), 17);
        assert_eq!(QueuePairOptions::new().patience().as_millis(), 3758);
        assert_eq!(with(Duration::ZERO).ack_timeout_code(), 1);
        assert_eq!(with(Duration::MAX).ack_timeout_code(), 31);
    }
}
