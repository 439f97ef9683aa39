//! Ports, their GUIDs and the links between them.

use rdma_core::{Guid, Lid, Mtu, PortState};

use super::field::Bits;
use super::{LinkSpeed, LinkWidth, PhysicalState, Query};

attribute! {
    /// A port's addresses, state and settings (14.2.5.6). On a switch, only port 0 has addresses.
    PortInfo, id 0x15, 64 bytes within PortInfoRecord at 4, {
        /// The key that guards the port's settings; zero if the reader may not see it.
        m_key: u64 = 0, 64 id => 3;
        /// The subnet's half of the port's GIDs.
        gid_prefix: u64 = 8, 64 id => 4;
        /// The port's base LID.
        lid: Lid = 16, 16 => 5;
        /// The master subnet manager's LID.
        sm_lid: Lid = 18, 16 => 6;
        /// What the port supports, a bit each. Bit 1 marks a subnet manager.
        capability_mask: u32 = 20, 32 hex => 7;
        /// Zero if the port is healthy.
        diagnostic_code: u16 = 24, 16 => 8;
        /// The seconds that the M_Key still protects after a violation, unless it is used again.
        m_key_lease_period: u16 = 26, 16 => 9;
        /// The port that the SMP came in by.
        local_port: u8 = 28, 8 => 10;
        /// The [`LinkWidth`] codes that the port may use, ORed together.
        link_width_enabled: u8 = 29, 8 => 11;
        /// The [`LinkWidth`] codes that the port can use, ORed together.
        link_width_supported: u8 = 30, 8 => 12;
        /// The width in use.
        link_width_active: LinkWidth = 31, 8 => 13;
        /// The speeds that the port can use: 1 SDR, 2 DDR and 4 QDR, ORed together.
        link_speed_supported: u8 = 32, 4 => 14;
        /// The link's logical state.
        state: PortState = 32 + 4, 4 => 15;
        /// The link's physical state.
        physical_state: PhysicalState = 33, 4 => 16;
        /// The physical state that the port takes when its link goes down.
        link_down_default_state: PhysicalState = 33 + 4, 4 => 17;
        /// How strictly the M_Key is checked, 0 to 3.
        m_key_protection: u8 = 34, 2 => 18;
        /// The LID mask control: the port has 2 to this power LIDs.
        lmc: u8 = 34 + 5, 3 => 20;
        /// The speed in use, unless an extended one is.
        link_speed_active: u8 = 35, 4 => 21;
        /// The speeds that the port may use.
        link_speed_enabled: u8 = 35 + 4, 4 => 22;
        /// The MTU in use on the link.
        neighbor_mtu: Option<Mtu> = 36, 4 => 23 as Mtu;
        /// The service level that reaches the master subnet manager.
        sm_service_level: u8 = 36 + 4, 4 => 24;
        /// The data virtual lanes that the port has: 1 for one lane, up to 5 for fifteen.
        vl_capacity: u8 = 37, 4 => 25;
        /// The kind of initialisation that the port asks of the subnet manager.
        init_type: u8 = 37 + 4, 4 => 26;
        /// How much high-priority traffic may pass before a low-priority packet, in 4 KiB.
        vl_high_limit: u8 = 38, 8 => 27;
        /// The number of entries in the high-priority arbitration table.
        vl_arbitration_high_capacity: u8 = 39, 8 => 28;
        /// The number of entries in the low-priority arbitration table.
        vl_arbitration_low_capacity: u8 = 40, 8 => 29;
        /// The kind of initialisation that the subnet manager did.
        init_type_reply: u8 = 41, 4 => 30;
        /// The largest MTU that the port supports.
        mtu_capacity: Option<Mtu> = 41 + 4, 4 => 31 as Mtu;
        /// How many packets in a row are dropped before a lane counts as stalled.
        vl_stall_count: u8 = 42, 3 => 32;
        /// How long a packet may wait at the head of a queue: 4.096 µs times 2 to this power.
        head_of_queue_lifetime: u8 = 42 + 3, 5 => 33;
        /// The data virtual lanes in use, coded as `vl_capacity` is.
        operational_vls: u8 = 43, 4 => 34;
        /// Whether P_Keys are checked on receipt.
        partition_enforcement_inbound: bool = 43 + 4, 1 => 35;
        /// Whether P_Keys are checked on sending.
        partition_enforcement_outbound: bool = 43 + 5, 1 => 36;
        /// Whether raw packets are discarded on receipt.
        filter_raw_inbound: bool = 43 + 6, 1 => 37;
        /// Whether raw packets are discarded on sending.
        filter_raw_outbound: bool = 43 + 7, 1 => 38;
        /// SMPs refused for their M_Key.
        m_key_violations: u16 = 44, 16 => 39;
        /// Packets refused for their P_Key.
        p_key_violations: u16 = 46, 16 => 40;
        /// Packets refused for their Q_Key.
        q_key_violations: u16 = 48, 16 => 41;
        /// The number of entries in the port's GUID table.
        guid_capacity: u8 = 50, 8 => 42;
        /// Set by a subnet manager that wants the port's clients to register again.
        client_reregister: bool = 51, 1 => 43;
        /// Whether P_Key violations by multicast packets go unreported.
        multicast_p_key_trap_suppression: u8 = 51 + 1, 2 => 44;
        /// The longest trip to any other port: 4.096 µs times 2 to this power.
        subnet_timeout: u8 = 51 + 3, 5 => 45;
        /// The longest that the port takes to answer an SMP, in the same form.
        response_time: u8 = 52 + 3, 5 => 47;
        /// The threshold of physical errors at which the link counts as poor.
        local_physical_errors: u8 = 53, 4 => 48;
        /// The threshold of buffer overruns.
        overrun_errors: u8 = 53 + 4, 4 => 49;
        /// The most flow-control credits that the port can have.
        max_credit_hint: u16 = 54, 16 => 50;
        /// The speed in use from the second set of extended ones: 0 none, 1 XDR.
        link_speed_extended_2_active: u8 = 56 + 1, 2;
        /// The speeds of that set that the port can use, ORed together.
        link_speed_extended_2_supported: u8 = 56 + 3, 2;
        /// The speeds of that set that the port may use.
        link_speed_extended_2_enabled: u8 = 56 + 5, 3;
        /// The link's round trip, in units of 4 ns.
        link_round_trip_latency: u32 = 57, 24 => 52;
        /// More of what the port supports.
        capability_mask_2: u16 = 60, 16 hex => 53;
        /// The extended speed in use: 0 none, 1 FDR, 2 EDR, 4 HDR, 8 NDR.
        link_speed_extended_active: u8 = 62, 4 => 54;
        /// The extended speeds that the port can use, ORed together.
        link_speed_extended_supported: u8 = 62 + 4, 4 => 55;
        /// The extended speeds that the port may use.
        link_speed_extended_enabled: u8 = 63 + 3, 5 => 57;
    }
}

/// XDR's bit in the fields for the second set of extended speeds.
const XDR: u8 = 1;

impl PortInfo {
    /// The speed in use, basic or extended. A link at FDR10 reports QDR here; see
    /// [`Port::speed`](crate::discovery::Port::speed).
    pub fn link_speed(&self) -> LinkSpeed {
        match (self.link_speed_extended_2_active(), self.link_speed_extended_active()) {
            (XDR, _) => LinkSpeed::XDR,
            (_, 0) => LinkSpeed::from_code(self.link_speed_active()),
            (_, extended) => LinkSpeed::from_code(extended << 4),
        }
    }

    pub(crate) fn supports_speed(&self, speed: LinkSpeed) -> bool {
        if speed == LinkSpeed::XDR {
            return self.link_speed_extended_2_supported() & XDR != 0;
        }
        (self.link_speed_extended_supported() << 4 | self.link_speed_supported()) & speed.code()
            != 0
    }
}

record! {
    /// A port's [`PortInfo`], as the subnet manager last read it (15.2.5.3).
    PortInfoRecord, id 0x12, 68 bytes + embedded_fields, {
        /// The LID of the port, or of its switch.
        end_port_lid: Lid = 0, 16 => 0;
        /// The port's number on its node.
        port: u8 = 2, 8 => 1;
        /// Bit 7 says that the requester understands extended link speeds.
        options: u8 = 3, 8 => 2;
    }
}

record! {
    /// One direction of a cable (15.2.5.11).
    LinkRecord, id 0x20, 6 bytes, {
        /// The LID at the near end.
        from_lid: Lid = 0, 16 => 0;
        /// The port at the near end.
        from_port: u8 = 2, 8 => 1;
        /// The port at the far end.
        to_port: u8 = 3, 8 => 2;
        /// The LID at the far end.
        to_lid: Lid = 4, 16 => 3;
    }
}

record! {
    /// A block of eight entries of a port's GUID table (15.2.5.18).
    GuidInfoRecord, id 0x30, 72 bytes, {
        /// The port's base LID.
        lid: Lid = 0, 16 => 0;
        /// Which block this is. Block 0 starts with the port's own GUID.
        block: u8 = 2, 8 => 1;
        /// The entries; an unused one is zero.
        guids: [Guid; 8] = 8, 512;
    }
}

impl Query<GuidInfoRecord> {
    /// Ingress `index` of the block, 0 to 7.
    pub fn guid(self, index: usize, guid: Guid) -> Self {
        if index >= 8 {
            return self.refuse(format!("a block has GUIDs 0 to 7, not {index}"));
        }
        self.set("guids", Bits { start: 64 * (1 + index), width: 64 }, 1 << (4 + index), &guid)
    }
}
