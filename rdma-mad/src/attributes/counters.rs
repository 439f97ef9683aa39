//! Port counters.

attribute! {
    /// A port's error and traffic counters (16.1.3.5). Each stops at its largest value, which the
    /// 32-bit traffic counters soon reach: see [`ExtendedPortCounters`].
    PortCounters, id 0x12, 44 bytes, {
        /// The port that was counted; 255 is the sum over the node.
        port: u8 = 1, 8;
        /// Minor errors on the lanes.
        symbol_errors: u16 = 4, 16;
        /// Times that the link retrained and recovered.
        link_error_recoveries: u8 = 6, 8;
        /// Times that the link failed to recover and went down.
        link_downs: u8 = 7, 8;
        /// Packets received with an error.
        receive_errors: u16 = 8, 16;
        /// Packets received that an earlier hop had marked bad.
        receive_remote_physical_errors: u16 = 10, 16;
        /// Packets received that the switch could not forward.
        receive_switch_relay_errors: u16 = 12, 16;
        /// Packets dropped because the port was down or congested.
        transmit_discards: u16 = 14, 16;
        /// Packets not sent because of partition or raw filtering.
        transmit_constraint_errors: u8 = 16, 8;
        /// Packets dropped on receipt because of partition or raw filtering.
        receive_constraint_errors: u8 = 17, 8;
        /// Times that physical errors passed their threshold.
        local_link_integrity_errors: u8 = 19, 4;
        /// Times that buffer overruns passed their threshold.
        excessive_buffer_overruns: u8 = 19 + 4, 4;
        /// Datagrams for queue pair 1 that were dropped for lack of room.
        qp1_dropped: u16 = 20, 16;
        /// SMPs that were dropped for lack of room.
        vl15_dropped: u16 = 22, 16;
        /// Data sent, in words of 4 bytes.
        transmit_words: u32 = 24, 32;
        /// Data received, in words of 4 bytes.
        receive_words: u32 = 28, 32;
        /// Packets sent.
        transmit_packets: u32 = 32, 32;
        /// Packets received.
        receive_packets: u32 = 36, 32;
        /// Ticks in which the port had data and could not send it.
        transmit_wait: u32 = 40, 32;
    }
}

attribute! {
    /// A port's 64-bit traffic counters (16.1.4.11). Some agents leave the unicast and multicast
    /// counters at zero, and say so in their class's capability mask.
    ExtendedPortCounters, id 0x1d, 72 bytes, {
        /// The port that was counted; 255 is the sum over the node.
        port: u8 = 1, 8;
        /// Data sent, in words of 4 bytes.
        transmit_words: u64 = 8, 64;
        /// Data received, in words of 4 bytes.
        receive_words: u64 = 16, 64;
        /// Packets sent.
        transmit_packets: u64 = 24, 64;
        /// Packets received.
        receive_packets: u64 = 32, 64;
        /// Unicast packets sent.
        unicast_transmit_packets: u64 = 40, 64;
        /// Unicast packets received.
        unicast_receive_packets: u64 = 48, 64;
        /// Multicast packets sent.
        multicast_transmit_packets: u64 = 56, 64;
        /// Multicast packets received.
        multicast_receive_packets: u64 = 64, 64;
    }
}
