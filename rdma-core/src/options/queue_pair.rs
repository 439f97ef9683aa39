//! The sizes and settings of a queue pair.

use std::time::Duration;

use super::{MAX_SEGMENTS, SharedMemory};
use crate::address::Gid;
use crate::description::DeviceInfo;
use crate::error::{Error, Result};
use crate::wire::roce::rnr_delay;

/// How to make a [`QueuePair`](crate::QueuePair).
#[doc(alias("ibv_qp_init_attr", "ibv_qp_attr", "ibv_qp_cap"))]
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
    pub(crate) traffic_class: Option<u8>,
    pub(crate) retry_count: Option<u8>,
    rnr_retry_count: Option<u8>,
    rnr_timer: Option<Duration>,
    pub(crate) read_depth: Option<u8>,
    pub(crate) shared_memory: Option<SharedMemory>,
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
            traffic_class: None,
            retry_count: None,
            rnr_retry_count: None,
            rnr_timer: None,
            read_depth: None,
            shared_memory: None,
        }
    }
}

impl QueuePairOptions {
    /// The default retry count. Soft-RoCE takes 7, the largest value, to mean for ever.
    pub(crate) const RETRIES: u8 = 6;
    /// The RNR retry count that means for ever. It is the default, because receiver-not-ready is
    /// back-pressure.
    pub(crate) const RNR_RETRIES: u8 = 7;
    /// The default RNR timer: 0.32 ms, where the kernel's connection manager would choose 655 ms.
    pub(crate) const RNR_TIMER: u8 = 10;
    /// The default read depth, and the most that the embedded provider has.
    pub(crate) const MAX_READS: u8 = 16;
    const MAX_DEPTH: usize = (u16::MAX / 2) as usize;

    /// The defaults.
    pub fn new() -> Self {
        Self::default()
    }

    /// How many sends, writes and reads may be in flight; more wait their turn. 64 by default,
    /// at most 32,767.
    #[doc(alias("max_send_wr"))]
    pub fn send_depth(self, send_depth: usize) -> Self {
        Self { send_depth, ..self }
    }

    /// How many receives may be posted or waiting to be taken. 64 by default, at most 32,767.
    #[doc(alias("max_recv_wr"))]
    pub fn receive_depth(self, receive_depth: usize) -> Self {
        Self { receive_depth, ..self }
    }

    /// How many buffers one request may gather or scatter. 1 by default.
    #[doc(alias("max_send_sge", "max_recv_sge"))]
    pub fn max_segments(self, max_segments: usize) -> Self {
        Self { max_segments, ..self }
    }

    /// Sends and writes up to this length travel inside the request, which saves an adapter one
    /// read of memory. 64 by default. A device that cannot do so much does none.
    #[doc(alias("max_inline_data"))]
    pub fn max_inline(self, max_inline: usize) -> Self {
        Self { max_inline, ..self }
    }

    /// The device's port, from 1. By default the first active one.
    pub fn port(self, port: u8) -> Self {
        Self { port: Some(port), ..self }
    }

    /// The source GID for connecting by hand. By default an adapter takes the first RoCE v2 GID of
    /// this network namespace that is IPv4, else not link-local; the embedded provider takes
    /// 127.0.0.1. The queue pair keeps the GID that its first endpoint named.
    #[doc(alias("sgid_index"))]
    pub fn gid(self, gid: Gid) -> Self {
        Self { gid: Some(gid), ..self }
    }

    /// How long an unacknowledged request is retried before the peer counts as lost. 3 s by
    /// default. Devices round it up, so it can take up to 2.25 times as long.
    ///
    /// Intel's irdma and Microsoft's mana drivers use a timeout of their own. Setting this option
    /// there logs a warning.
    pub fn peer_timeout(self, peer_timeout: Duration) -> Self {
        Self { peer_timeout, ..self }
    }

    /// The IP type of service of the packets that this end sends: the DSCP times 4, plus the two
    /// ECN bits. It selects a RoCE network's lossless queue; 106 is DSCP 26 with ECN on.
    ///
    /// By default an end that accepts a connection takes the class of the end that connects, and
    /// that one takes its port's `default_roce_tos`, or 0 on the embedded provider. A non-zero
    /// [`Path::traffic_class`](crate::Path::traffic_class) takes precedence for its peer.
    /// InfiniBand ports refuse the option: they have service levels.
    #[doc(alias("tos", "RDMA_OPTION_ID_TOS"))]
    pub fn traffic_class(self, traffic_class: u8) -> Self {
        Self { traffic_class: Some(traffic_class), ..self }
    }

    /// How many times an unacknowledged request is sent again, from 0 to 7. The tries divide the
    /// [`peer_timeout`](Self::peer_timeout) evenly.
    ///
    /// By default adapters retry 6 times, and the embedded provider as often as the measured round
    /// trip suggests, which repairs a loss sooner. Soft-RoCE refuses 7, as it would never give up.
    #[doc(alias("retry_cnt"))]
    pub fn retry_count(self, retry_count: u8) -> Self {
        Self { retry_count: Some(retry_count), ..self }
    }

    /// How many times a message is sent again when the peer has no receive for it (receiver not
    /// ready), from 0 to 7. After that the queue pair fails with
    /// [`Status::RNR_RETRY_EXCEEDED`](crate::Status::RNR_RETRY_EXCEEDED). 7, the default, means
    /// for ever.
    #[doc(alias("rnr_retry"))]
    pub fn rnr_retry_count(self, rnr_retry_count: u8) -> Self {
        Self { rnr_retry_count: Some(rnr_retry_count), ..self }
    }

    /// How long the peer is told to wait when this end has no receive for its message. 0.32 ms by
    /// default, and at most 655.36 ms. It is rounded up to one of the 32 times that packets can
    /// state.
    #[doc(alias("min_rnr_timer"))]
    pub fn rnr_timer(self, rnr_timer: Duration) -> Self {
        Self { rnr_timer: Some(rnr_timer), ..self }
    }

    /// How many READs and atomic operations this end has in flight, and serves, at once: verbs'
    /// initiator depth and responder resources. The smaller of the two ends' values holds.
    ///
    /// From 1 to [`Limits::read_depth`](crate::Limits::read_depth). By default that limit, or 16
    /// if it is higher.
    #[doc(alias("max_rd_atomic", "max_dest_rd_atomic"))]
    pub fn read_depth(self, read_depth: u8) -> Self {
        Self { read_depth: Some(read_depth), ..self }
    }

    /// Which peers on this host the embedded provider reaches through shared memory. By default,
    /// those of the same user. An adapter never does.
    ///
    /// A queue pair with a [`traffic_class`](Self::traffic_class) or a limited
    /// [`rnr_retry_count`](Self::rnr_retry_count) stays on UDP, since those are about packets.
    pub fn shared_memory(self, shared_memory: SharedMemory) -> Self {
        Self { shared_memory: Some(shared_memory), ..self }
    }

    /// The room that the queue pair reserves in its completion queue.
    pub fn room(&self) -> usize {
        self.send_depth.saturating_add(self.receive_depth)
    }

    pub(crate) fn has_own_peer_timeout(&self) -> bool {
        self.peer_timeout != Self::default().peer_timeout
    }

    pub(crate) fn retries(&self) -> u8 {
        self.retry_count.unwrap_or(Self::RETRIES)
    }

    pub(crate) fn rnr_retries(&self) -> u8 {
        self.rnr_retry_count.unwrap_or(Self::RNR_RETRIES)
    }

    /// The code of the shortest RNR timer that is long enough. Code 0 is the longest.
    pub(crate) fn rnr_timer_code(&self) -> u8 {
        let code_for = |timer| (1..32).find(|&code| rnr_delay(code) >= timer).unwrap_or(0);
        self.rnr_timer.map_or(Self::RNR_TIMER, code_for)
    }

    /// The timeout of one try, as the exponent in 4.096 µs × 2^n.
    pub(crate) fn ack_timeout_code(&self) -> u8 {
        let units = self.peer_timeout.as_nanos().div_ceil(4096 * (u128::from(self.retries()) + 1));
        // Zero would mean no timeout at all.
        units.next_power_of_two().ilog2().clamp(1, 31) as u8
    }

    /// How long all tries take together.
    pub(crate) fn total_timeout(&self) -> Duration {
        Duration::from_nanos((4096 << self.ack_timeout_code()) * (u64::from(self.retries()) + 1))
    }

    /// Refuses values that no device takes.
    ///
    /// # Errors
    ///
    /// `InvalidInput`, with the option and its range.
    pub fn check(&self) -> Result<()> {
        self.check_limits(Self::MAX_DEPTH, MAX_SEGMENTS, u8::MAX, "any device")
    }

    pub(crate) fn check_for(&self, device: &DeviceInfo) -> Result<()> {
        let limits = device.limits;
        let depth = limits.queue_depth().min(Self::MAX_DEPTH);
        self.check_limits(depth, limits.segments(), limits.read_depth(), &device.name)
    }

    /// Refuses the options that mean something only on a reliable connection.
    pub(crate) fn check_unconnected(&self) -> Result<()> {
        let given = [
            ("retry_count", self.retry_count.is_some()),
            ("rnr_retry_count", self.rnr_retry_count.is_some()),
            ("rnr_timer", self.rnr_timer.is_some()),
            ("read_depth", self.read_depth.is_some()),
            ("shared_memory", self.shared_memory.is_some()),
        ];
        given.into_iter().find(|&(_, is_given)| is_given).map_or(Ok(()), |(name, _)| {
            Err(Error::invalid(format!("`{name}` applies only to connected queue pairs")))
        })
    }

    fn check_limits(&self, depth: usize, segments: usize, reads: u8, device: &str) -> Result<()> {
        for (name, value, least, limit) in [
            ("send_depth", Some(self.send_depth), 1, depth),
            ("receive_depth", Some(self.receive_depth), 1, depth),
            ("max_segments", Some(self.max_segments), 1, segments),
            ("read_depth", self.read_depth.map(usize::from), 1, reads.into()),
            ("retry_count", self.retry_count.map(usize::from), 0, 7),
            ("rnr_retry_count", self.rnr_retry_count.map(usize::from), 0, 7),
        ] {
            if let Some(value) = value.filter(|value| !(least..=limit).contains(value)) {
                let message =
                    format!("`{name}` must be from {least} to {limit} on {device}, not {value}");
                return Err(Error::invalid(message));
            }
        }
        let longest = rnr_delay(0);
        if let Some(timer) = self.rnr_timer.filter(|&timer| timer > longest) {
            let message = format!("`rnr_timer` must be at most {longest:?}, not {timer:?}");
            return Err(Error::invalid(message));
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
        assert_eq!(QueuePairOptions::new().total_timeout().as_millis(), 3758);
        assert_eq!(with(Duration::ZERO).ack_timeout_code(), 1);
        assert_eq!(with(Duration::MAX).ack_timeout_code(), 31);
    }

    #[test]
    fn the_tries_share_the_peer_timeout_however_many_they_are() {
        for retries in 0..=7 {
            let total_timeout = QueuePairOptions::new().retry_count(retries).total_timeout();
            assert!(
                (3000..6000).contains(&total_timeout.as_millis()),
                "{retries}: {total_timeout:?}"
            );
        }
    }

    #[test]
    fn the_rnr_timer_rounds_up() {
        for (micros, code) in [(0, 1), (320, 10), (321, 11), (491_520, 31), (491_521, 0)] {
            let options = QueuePairOptions::new().rnr_timer(Duration::from_micros(micros));
            assert_eq!(options.rnr_timer_code(), code);
        }
    }
}
