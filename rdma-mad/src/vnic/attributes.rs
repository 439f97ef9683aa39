//! The layouts. All numbers are big-endian.

use zerocopy::network_endian::{U16, U32, U64};
use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout, Unaligned};

macro_rules! layouts {
    ($($(#[$doc:meta])* $name:ident, $len:literal bytes $fields:tt)*) => {$(
        $(#[$doc])*
        #[derive(Clone, Copy, Debug, PartialEq, Eq)]
        #[derive(FromBytes, IntoBytes, KnownLayout, Immutable, Unaligned)]
        #[repr(C)]
        pub struct $name $fields

        /// All zeros.
        impl Default for $name {
            fn default() -> Self {
                zerocopy::FromZeros::new_zeroed()
            }
        }

        const _: () = assert!(size_of::<$name>() == $len);
    )*};
}

layouts! {
    /// A port and its virtual switch. Reserved bytes are stored and echoed.
    VeswPortInfo, 280 bytes {
        /// The manager's name for the fabric; only stored.
        pub fabric_id: U16,
        /// The virtual switch, in the low 12 bits.
        pub vesw_id: U16,
        reserved_4: [u8; 6],
        /// Which of the unicast DLIDs are in use.
        pub def_port_mask: U16,
        reserved_12: [u8; 2],
        /// The partition.
        pub pkey: U16,
        reserved_16: [u8; 4],
        /// The DLID of multicast frames that the MAC table does not list.
        pub u_mcast_dlid: U32,
        /// The DLIDs of unicast frames whose destination is unknown.
        pub u_ucast_dlid: [U32; 16],
        /// Routing control, a nibble for each kind of frame.
        pub rc: U32,
        reserved_92: [u8; 56],
        /// The ceiling for the interface's MTU.
        pub eth_mtu: U16,
        reserved_150: [u8; 2],
        /// The manager's name for the port; only stored.
        pub port_num: U32,
        /// 1 up, 2 down. Set ignores it.
        pub link_status: u8,
        reserved_157: [u8; 3],
        /// The interface's address.
        pub base_mac: [u8; 6],
        /// [`FORWARDING`](Self::FORWARDING) or [`DROP_ALL`](Self::DROP_ALL).
        pub config_state: u8,
        /// Forwarding if it is so configured and the link is up. Set ignores it.
        pub oper_state: u8,
        /// The number of rows in the MAC table. Set ignores it.
        pub max_mac_table_entries: U16,
        /// How many of them may be for source addresses. Set ignores it.
        pub max_source_mac_entries: U16,
        /// The MAC table's digest. Set ignores it.
        pub mac_table_digest: U32,
        reserved_176: [u8; 4],
        /// The port's LID.
        pub encap_slid: U32,
        /// The SC of tagged unicast frames, by priority.
        pub pcp_to_sc_uc: [u8; 8],
        /// The VL of tagged unicast frames, by priority.
        pub pcp_to_vl_uc: [u8; 8],
        /// The SC of tagged multicast frames, by priority.
        pub pcp_to_sc_mc: [u8; 8],
        /// The VL of tagged multicast frames, by priority.
        pub pcp_to_vl_mc: [u8; 8],
        /// The SC and the VL of untagged unicast frames.
        pub non_vlan_uc: [u8; 2],
        /// The SC and the VL of untagged multicast frames.
        pub non_vlan_mc: [u8; 2],
        reserved_220: [u8; 48],
        /// A number that changes with the unicast list. Set ignores it.
        pub unicast_generation: U16,
        /// A number that changes with the multicast list. Set ignores it.
        pub multicast_generation: U16,
        reserved_272: [u8; 8],
    }

    /// A range of the MAC table. Its entries follow, except in a Get.
    MacTableHeader, 8 bytes {
        /// The first row.
        pub first: U16,
        /// How many: at most 125, and no more than fit the datagram.
        pub count: U16,
        /// The manager's digest of the whole table; only stored.
        pub digest: U32,
    }

    /// A row of the MAC table.
    MacTableEntry, 16 bytes {
        /// The address. Zeros empty the row.
        pub mac: [u8; 6],
        /// Stored, and never applied.
        pub mask: [u8; 6],
        /// The DLID in bits 8 to 31. Bit 5 marks an entry for a source address.
        pub word: U32,
    }

    /// A range of a list. In a reply its addresses follow, 6 bytes each.
    MacListHeader, 8 bytes {
        /// The first address.
        pub first: U16,
        /// How many. 0 asks for as many as fit, which is at most 333.
        pub count: U16,
        /// The length of the whole list.
        pub total: U16,
        /// A number that changes whenever the list does.
        pub generation: U16,
    }

    /// Identifies the port that a set of counters belongs to.
    PortIdentity, 8 bytes {
        /// The port's index.
        pub index: U16,
        /// Its virtual switch.
        pub vesw_id: U16,
        /// The manager's name for it.
        pub port_num: U32,
    }

    /// One direction's part of the [`SummaryCounters`].
    TrafficCounters, 88 bytes {
        /// Good unicast frames.
        pub unicast: U64,
        /// Good multicast and broadcast frames.
        pub mcastbcast: U64,
        /// Good frames without a VLAN tag.
        pub untagged: U64,
        /// Good frames with a VLAN tag.
        pub vlan: U64,
        /// Frames of up to 64, 127, 255, 511, 1023 and 1518 bytes, and longer ones.
        pub sizes: [U64; 7],
    }

    /// A port's traffic.
    SummaryCounters, 360 bytes {
        /// The port.
        pub port: PortIdentity,
        /// Frames that were not sent.
        pub tx_errors: U64,
        /// Packets that were not delivered.
        pub rx_errors: U64,
        /// Frames to send.
        pub tx_packets: U64,
        /// Frames received.
        pub rx_packets: U64,
        /// The bytes of the frames to send.
        pub tx_bytes: U64,
        /// The bytes of the frames received.
        pub rx_bytes: U64,
        /// The kinds and sizes of the frames to send.
        pub tx: TrafficCounters,
        /// The kinds and sizes of the frames received.
        pub rx: TrafficCounters,
        reserved_232: [u8; 128],
    }

    /// A port's drops.
    ErrorCounters, 304 bytes {
        /// The port.
        pub port: PortIdentity,
        /// All frames that were not sent.
        pub tx_errors: U64,
        /// All packets that were not delivered.
        pub rx_errors: U64,
        reserved_24: [u8; 8],
        /// Always zero, because source addresses are not filtered.
        pub tx_smac_filt: U64,
        reserved_40: [u8; 24],
        /// Frames that no rule gave a destination.
        pub tx_dlid_zero: U64,
        reserved_72: [u8; 8],
        /// Frames that were not sent for a reason with no field here.
        pub tx_logic: U64,
        reserved_88: [u8; 8],
        /// Frames to send while the port was not forwarding.
        pub tx_drop_state: U64,
        /// Packets for a switch that no port is on.
        pub rx_bad_veswid: U64,
        reserved_112: [u8; 8],
        /// Frames of under 60 bytes.
        pub rx_runt: U64,
        /// Frames that were too long for the MTU.
        pub rx_oversize: U64,
        reserved_136: [u8; 8],
        /// Always zero, because these frames count as `rx_drop_state`.
        pub rx_eth_down: U64,
        /// Packets that came while the port was not forwarding, or its interface was down.
        pub rx_drop_state: U64,
        /// Packets that were not delivered for a reason with no field here.
        pub rx_logic: U64,
        reserved_168: [u8; 136],
    }
}

impl VeswPortInfo {
    /// The state in which nothing passes.
    pub const DROP_ALL: u8 = 1;
    /// The state in which frames pass.
    pub const FORWARDING: u8 = 3;
}
