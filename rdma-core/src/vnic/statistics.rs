//! A port's counters.

use std::fmt;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use super::ethernet::Addressing;

/// The frame check sequence is never carried, but is counted so that lengths match an Ethernet's.
const FCS_LEN: usize = 4;
/// The longest frame of each size bucket but the last.
const BUCKET_ENDS: [usize; 6] = [64, 127, 255, 511, 1023, 1518];
const BUCKET_NAMES: [&str; 7] =
    ["64", "65_127", "128_255", "256_511", "512_1023", "1024_1518", "1519_max"];

macro_rules! faults {
    ($($(#[doc = $doc:literal])* $fault:ident $name:literal,)*) => {
        /// Why a frame or a packet was dropped. Displays as its counter's name.
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
        #[non_exhaustive]
        pub enum Fault {
            $($(#[doc = $doc])* $fault,)*
        }

        const FAULTS: &[(Fault, &str)] = &[$((Fault::$fault, $name),)*];
    };
}

faults! {
    /// The port is not forwarding.
    TxDropState "tx_drop_state",
    /// No rule gives the frame a destination.
    TxDlidZero "tx_dlid_zero",
    /// The carrier has no route to the destination.
    TxDlidUnknown "tx_dlid_unknown",
    /// The frame is shorter than an Ethernet header.
    TxRunt "tx_runt",
    /// The frame is longer than the MTU, a header and one tag.
    TxOversize "tx_oversize",
    /// The carrier could not send a packet, which had been counted as good.
    TxCarrier "tx_carrier",
    /// The port is not forwarding, or its interface is down.
    RxDropState "rx_drop_state",
    /// The frame is shorter than 60 bytes.
    RxRunt "rx_runt",
    /// The frame is longer than the MTU, a header and one tag.
    RxOversize "rx_oversize",
    /// The packet is of another partition.
    RxBadPKey "rx_bad_pkey",
    /// No port is on the packet's switch. It is counted on the first port.
    RxBadSwitchId "rx_bad_veswid",
    /// The packet is truncated. It is counted on the first port.
    RxTruncated "rx_truncated",
    /// The packet is not a VNIC packet. It is counted on the first port.
    RxForeign "rx_foreign",
    /// Frames arrived faster than they were received, so there was no buffer for this one.
    RxNoBuffer "rx_no_buffer",
}

impl fmt::Display for Fault {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(FAULTS[*self as usize].1)
    }
}

/// The counters of one direction.
///
/// Packets, bytes and sizes include runts, oversize frames and dropped sends. The rest count only
/// good frames.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Traffic {
    bytes: u64,
    sizes: [u64; 7],
    /// Indexed by whether a frame is multicast, and then by whether it is tagged.
    good: [[u64; 2]; 2],
    errors: u64,
}

impl Traffic {
    /// The number of frames.
    pub fn packets(&self) -> u64 {
        self.sizes.iter().sum()
    }

    /// The frames' bytes as on an Ethernet: padded to 60, plus 4 for each check sequence.
    pub fn bytes(&self) -> u64 {
        self.bytes
    }

    /// The sum of this direction's [`Fault`]s, each of which is a drop.
    pub fn errors(&self) -> u64 {
        self.errors
    }

    /// Good unicast frames.
    pub fn unicast(&self) -> u64 {
        self.good[0].iter().sum()
    }

    /// Good multicast and broadcast frames.
    pub fn mcastbcast(&self) -> u64 {
        self.good[1].iter().sum()
    }

    /// Good frames without a VLAN tag.
    pub fn untagged(&self) -> u64 {
        self.good.iter().map(|cast| cast[0]).sum()
    }

    /// Good frames with a VLAN tag.
    pub fn vlan(&self) -> u64 {
        self.good.iter().map(|cast| cast[1]).sum()
    }

    /// Frames of up to 64, 127, 255, 511, 1023 and 1518 [bytes](Self::bytes), and longer ones.
    pub fn sizes(&self) -> [u64; 7] {
        self.sizes
    }
}

/// A snapshot of a port's counters.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Statistics {
    tx: Traffic,
    rx: Traffic,
    faults: [u64; FAULTS.len()],
}

impl Statistics {
    /// The counters of frames that the port was given to send.
    pub fn tx(&self) -> &Traffic {
        &self.tx
    }

    /// The counters of frames that the port received.
    pub fn rx(&self) -> &Traffic {
        &self.rx
    }

    /// How many were dropped for this reason.
    pub fn dropped(&self, fault: Fault) -> u64 {
        self.faults[fault as usize]
    }

    /// Every counter, by name.
    pub fn counters(&self) -> Vec<(String, u64)> {
        let mut all = Vec::new();
        for (direction, traffic) in [("tx", &self.tx), ("rx", &self.rx)] {
            let totals = [
                ("packets", traffic.packets()),
                ("bytes", traffic.bytes),
                ("errors", traffic.errors),
                ("dropped", traffic.errors),
                ("unicast", traffic.unicast()),
                ("mcastbcast", traffic.mcastbcast()),
                ("untagged", traffic.untagged()),
                ("vlan", traffic.vlan()),
            ];
            all.extend(totals.map(|(name, count)| (format!("{direction}_{name}"), count)));
            let sizes = BUCKET_NAMES.iter().map(|name| format!("{direction}_size_{name}"));
            all.extend(sizes.zip(traffic.sizes));
            all.extend(self.faults_of(direction).map(|(name, count)| (name.to_owned(), count)));
        }
        all
    }

    fn faults_of(&self, direction: &str) -> impl Iterator<Item = (&'static str, u64)> {
        let named = FAULTS.iter().map(|fault| fault.1).zip(self.faults);
        named.filter(move |(name, _)| name.starts_with(direction))
    }
}

#[derive(Debug, Default)]
pub(super) struct Counters {
    pub tx: DirectionCounters,
    pub rx: DirectionCounters,
    faults: [AtomicU64; FAULTS.len()],
}

/// The live counters of one direction. They have their own cache lines, because different threads
/// may serve the two directions.
#[derive(Debug, Default)]
#[repr(align(128))]
pub(super) struct DirectionCounters {
    bytes: AtomicU64,
    sizes: [AtomicU64; 7],
    good: [[AtomicU64; 2]; 2],
}

impl DirectionCounters {
    #[inline]
    pub fn count_length(&self, frame_len: usize) {
        let len = frame_len.saturating_add(FCS_LEN);
        self.bytes.fetch_add(len as u64, Relaxed);
        self.sizes[BUCKET_ENDS.iter().filter(|&&end| len > end).count()].fetch_add(1, Relaxed);
    }

    #[inline]
    pub fn count_good(&self, frame: &[u8]) {
        if let Some(Addressing { destination, priority }) = Addressing::of(frame) {
            let cast = &self.good[usize::from(destination.is_multicast())];
            cast[usize::from(priority.is_some())].fetch_add(1, Relaxed);
        }
    }

    fn read(&self) -> Traffic {
        let (bytes, sizes) = (self.bytes.load(Relaxed), read(&self.sizes));
        Traffic { bytes, sizes, good: self.good.each_ref().map(read), errors: 0 }
    }
}

impl Counters {
    pub fn count(&self, fault: Fault, count: u64) {
        self.faults[fault as usize].fetch_add(count, Relaxed);
    }

    pub fn read(&self) -> Statistics {
        let mut all =
            Statistics { tx: self.tx.read(), rx: self.rx.read(), faults: read(&self.faults) };
        let errors = |direction| all.faults_of(direction).map(|(_, count)| count).sum();
        (all.tx.errors, all.rx.errors) = (errors("tx"), errors("rx"));
        all
    }
}

fn read<const N: usize>(counters: &[AtomicU64; N]) -> [u64; N] {
    counters.each_ref().map(|counter| counter.load(Relaxed))
}
