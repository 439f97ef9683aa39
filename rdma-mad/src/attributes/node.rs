//! Nodes.

use rdma_core::{Guid, Lid};

use super::layout::mask;
use super::{NodeType, Query, Text};

attribute! {
    /// What a node says of itself and of the port that the SMP came in by (14.2.5.3).
    NodeInfo, id 0x11, 40 bytes within NodeRecord at 4, {
        /// The newest datagram format that the node supports.
        base_version: u8 = 0, 8 => 2;
        /// The newest version of subnet management that the node supports.
        class_version: u8 = 1, 8 => 3;
        /// Adapter, switch or router.
        node_type: NodeType = 2, 8 => 4;
        /// The number of physical ports.
        port_count: u8 = 3, 8 => 5;
        /// Shared by the nodes of one chassis or host.
        system_image_guid: Guid = 4, 64 => 6;
        /// The node's GUID.
        node_guid: Guid = 12, 64 => 7;
        /// The port's GUID. A switch has one for all its ports.
        port_guid: Guid = 20, 64 => 8;
        /// The number of entries in the port's P_Key table.
        partition_capacity: u16 = 28, 16 => 9;
        /// The manufacturer's number for the model.
        device_id: u16 = 30, 16 hex => 10;
        /// The manufacturer's revision of the model.
        revision: u32 = 32, 32 hex => 11;
        /// The port that the SMP came in by.
        local_port: u8 = 36, 8 => 12;
        /// The manufacturer's 24-bit IEEE OUI.
        vendor_id: u32 = 37, 24 hex => 13;
    }
}

record! {
    /// An adapter's or router's port, or a switch, as the subnet manager knows it (15.2.5.2).
    NodeRecord, id 0x11, 108 bytes + embedded_fields, {
        /// The port's base LID.
        lid: Lid = 0, 16 => 0;
        /// Reserved, but counted as a component.
        reserved: u16 = 2, 16 => 1;
        /// The name that the node gives itself.
        description: Text = 44, 512;
    }
}

impl Query<NodeRecord> {
    /// The name that the node gives itself, in full.
    pub fn description(self, text: impl AsRef<[u8]>) -> Self {
        self.set_text("description", bits!(44, 512), mask(14..=14), text.as_ref())
    }
}

attribute! {
    /// A switch's capacities and settings (14.2.5.4).
    SwitchInfo, id 0x12, 20 bytes, {
        /// The number of entries that the linear forwarding table can hold.
        linear_fdb_capacity: u16 = 0, 16;
        /// The number of entries that the random forwarding table can hold.
        random_fdb_capacity: u16 = 2, 16;
        /// The number of entries that the multicast forwarding table can hold.
        multicast_fdb_capacity: u16 = 4, 16;
        /// The highest LID in the linear forwarding table.
        linear_fdb_top: Lid = 6, 16;
        /// Where packets go whose LID is not in the random forwarding table.
        default_port: u8 = 8, 8;
        /// Where multicast packets with an unknown LID go.
        default_multicast_primary_port: u8 = 9, 8;
        /// Where such packets go if they came in by the primary port.
        default_multicast_not_primary_port: u8 = 10, 8;
        /// How long a packet may stay in the switch: 4.096 µs times 2 to this power.
        lifetime: u8 = 11, 5;
        /// Whether a port changed state since the subnet manager last cleared this.
        port_state_change: bool = 11 + 5, 1;
        /// Which shortcuts for programming SL-to-VL tables the switch supports.
        optimized_sl_to_vl_mapping: u8 = 11 + 6, 2;
        /// LID and LMC pairs per port, with a random forwarding table.
        lids_per_port: u16 = 12, 16;
        /// The number of entries in each port's partition enforcement table.
        partition_enforcement_capacity: u16 = 14, 16;
        /// Whether the switch can check P_Keys on receipt.
        inbound_enforcement_capable: bool = 16, 1;
        /// Whether the switch can check P_Keys on sending.
        outbound_enforcement_capable: bool = 16 + 1, 1;
        /// Whether the switch can discard raw packets on receipt.
        filter_raw_inbound_capable: bool = 16 + 2, 1;
        /// Whether the switch can discard raw packets on sending.
        filter_raw_outbound_capable: bool = 16 + 3, 1;
        /// Whether port 0 is a full end port.
        enhanced_port_0: bool = 16 + 4, 1;
        /// The highest LID in the multicast forwarding table.
        multicast_fdb_top: Lid = 18, 16;
    }
}
