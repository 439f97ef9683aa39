//! What only some devices can do.

bitflags::bitflags! {
    /// The optional features of a [`Device`](crate::Device).
    #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
    pub struct Capabilities: u32 {
        /// [`DatagramPair`](crate::DatagramPair)s.
        const DATAGRAMS = 1;
        /// A datagram queue pair's [number](crate::DatagramOptions::number) can be chosen.
        const CHOSEN_NUMBERS = 1 << 1;
        /// [`SharedReceiveQueue`](crate::SharedReceiveQueue)s.
        const SHARED_RECEIVES = 1 << 2;
        /// Fetch-and-add and compare-and-swap.
        const ATOMICS = 1 << 3;
        /// [`RawPacketPair`](crate::RawPacketPair)s, with flow rules.
        const RAW_PACKETS = 1 << 4;
        /// [Stripping](crate::FrameOptions::strip_cvlan) of customer VLAN tags.
        const CVLAN_STRIPPING = 1 << 5;
        /// [`HashingPair`](crate::HashingPair)s.
        const HASHING = 1 << 6;
        /// A [`Clock`](crate::Clock), and timestamps in completions.
        const TIMESTAMPS = 1 << 7;
        /// It can carry a VNIC's packets in datagrams.
        const VNIC = 1 << 8;
        /// The driver carries Omni-Path VNIC packets itself: verbs' device capability bit 35.
        const NATIVE_VNIC = 1 << 9;
        /// Type 2 memory windows: the key of a [`Grant`](crate::Grant) works on one connection alone.
        const WINDOWS = 1 << 10;
    }
}
