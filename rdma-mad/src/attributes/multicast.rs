//! Multicast groups.

use rdma_core::{Gid, Lid, Mtu};

use super::{JoinState, PacketLifetime, Rate, Select};

record! {
    /// A multicast group, and one port's membership of it (15.2.5.17).
    McMemberRecord, id 0x38, 52 bytes, {
        /// The group's GID. In a join, zero asks the subnet administrator to choose one.
        group_gid: Gid = 0, 128 => 0;
        /// The member's GID.
        port_gid: Gid = 16, 128 => 1;
        /// The Q_Key that the group's datagrams carry.
        q_key: u32 = 32, 32 hex => 2;
        /// The group's LID.
        group_lid: Lid = 36, 16 => 3;
        /// The group's MTU.
        mtu: Option<Mtu> = 38, 8 => 4..=5 as Select<Mtu>;
        /// The global route header's traffic class.
        traffic_class: u8 = 39, 8 => 6;
        /// The partition.
        p_key: u16 = 40, 16 hex => 7;
        /// The group's rate.
        rate: Rate = 42, 8 => 8..=9 as Select<Rate>;
        /// The longest that a packet takes to reach every member.
        packet_lifetime: PacketLifetime = 43, 8 => 10..=11 as Select<PacketLifetime>;
        /// The service level.
        service_level: u8 = 44, 4 => 12;
        /// The global route header's flow label.
        flow_label: u32 = 44 + 4, 20 => 13;
        /// The global route header's hop limit.
        hop_limit: u8 = 47, 8 => 14;
        /// How far the group reaches; 2 is this subnet.
        scope: u8 = 48, 4 => 15;
        /// How the port belongs to the group.
        join_state: JoinState = 48 + 4, 4 => 16;
        /// Whether another port joined on this one's behalf.
        proxy_join: bool = 49, 1 => 17;
    }
}
