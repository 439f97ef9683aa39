//! Paths between ports.

use rdma_core::{Gid, Lid, Mtu, Path};

use super::{PacketLifetime, Rate, Select};

record! {
    /// What packets from one port to another must carry (15.2.5.16).
    ///
    /// It converts to the [`Path`] along which a queue pair connects:
    ///
    /// ```no_run
    /// # use rdma_mad::attributes::PathRecord;
    /// # async fn run(
    /// #     client: rdma_mad::Client, pair: rdma_core::QueuePair, peer: rdma_core::Endpoint,
    /// # ) -> Result<(), Box<dyn std::error::Error>> {
    /// let query = PathRecord::query().source_gid(pair.endpoint()?.gid()).reversible(true);
    /// let path = client.get(query.destination_gid(peer.gid())).await?;
    /// pair.connect(&peer.with_path(path.into()))?;
    /// # Ok(()) }
    /// ```
    PathRecord, id 0x35, 64 bytes, {
        /// The service that the path is for, which quality-of-service rules may look at.
        service_id: u64 = 0, 64 id => 0..=1;
        /// The GID at the far end.
        destination_gid: Gid = 8, 128 => 2;
        /// The GID at the near end.
        source_gid: Gid = 24, 128 => 3;
        /// The LID at the far end, or of the router towards it.
        destination_lid: Lid = 40, 16 => 4;
        /// The LID at the near end.
        source_lid: Lid = 42, 16 => 5;
        /// Whether the path is for raw packets.
        raw_traffic: bool = 44, 1 => 6;
        /// The global route header's flow label.
        flow_label: u32 = 44 + 4, 20 => 8;
        /// The global route header's hop limit. Above 1, the path leaves the subnet.
        hop_limit: u8 = 47, 8 => 9;
        /// The global route header's traffic class.
        traffic_class: u8 = 48, 8 => 10;
        /// Whether the path also works backwards, as a connection needs.
        reversible: bool = 49, 1 => 11;
        /// In a query, the most paths to return for each pair of ports.
        path_count: u8 = 49 + 1, 7 => 12;
        /// The partition.
        p_key: u16 = 50, 16 hex => 13;
        /// The quality-of-service class.
        qos_class: u16 = 52, 12 => 14;
        /// The service level.
        service_level: u8 = 53 + 4, 4 => 15;
        /// The largest payload that every link on the path carries.
        mtu: Option<Mtu> = 54, 8 => 16..=17 as Select<Mtu>;
        /// The rate of the slowest link on the path.
        rate: Rate = 55, 8 => 18..=19 as Select<Rate>;
        /// The longest that a packet takes along the path.
        packet_lifetime: PacketLifetime = 56, 8 => 20..=21 as Select<PacketLifetime>;
        /// The rank among the paths between the same ports; lower is better.
        preference: u8 = 57, 8 => 22;
    }
}

impl From<&PathRecord> for Path {
    fn from(record: &PathRecord) -> Self {
        let path = Self::new()
            .destination_lid(record.destination_lid())
            .p_key(record.p_key())
            .service_level(record.service_level())
            .rate(record.rate().code())
            .traffic_class(record.traffic_class())
            .flow_label(record.flow_label())
            .hop_limit(record.hop_limit());
        record.mtu().map_or(path, |mtu| path.mtu(mtu))
    }
}

impl From<PathRecord> for Path {
    fn from(record: PathRecord) -> Self {
        Self::from(&record)
    }
}
