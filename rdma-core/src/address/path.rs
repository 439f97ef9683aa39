//! How packets travel to a peer.

use super::{Lid, Mtu};

/// Overrides for the way to an [`Endpoint`](crate::Endpoint), such as a subnet manager's path
/// record gives. The defaults suit RoCE, and a single InfiniBand subnet. The embedded provider
/// uses the MTU and the traffic class, and refuses any partition but the default one.
#[doc(alias("ibv_ah_attr"))]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[must_use]
pub struct Path {
    pub(crate) destination_lid: Option<Lid>,
    pub(crate) mtu: Option<Mtu>,
    pub(crate) p_key: Option<u16>,
    pub(crate) service_level: u8,
    pub(crate) rate: u8,
    pub(crate) traffic_class: u8,
    pub(crate) flow_label: u32,
    pub(crate) hop_limit: u8,
}

impl Path {
    /// The defaults.
    pub fn new() -> Self {
        Self::default()
    }

    /// The LID to send to instead of the peer's own: a router's, or another of the peer's.
    pub fn destination_lid(self, lid: Lid) -> Self {
        Self { destination_lid: Some(lid), ..self }
    }

    /// The path's MTU, if it is below both ports'. Both ends must be given the same.
    pub fn mtu(self, mtu: Mtu) -> Self {
        Self { mtu: Some(mtu), ..self }
    }

    /// The partition, which must be in the port's table. By default the table's first.
    ///
    /// A datagram queue pair is in [one partition](crate::DatagramOptions::p_key) for its whole
    /// life, and refuses a path in another.
    pub fn p_key(self, key: u16) -> Self {
        Self { p_key: Some(key), ..self }
    }

    /// The service level; the low 4 bits count.
    pub fn service_level(self, level: u8) -> Self {
        Self { service_level: level & 0xf, ..self }
    }

    /// The static rate, as a path record codes it. By default the port's full rate.
    pub fn rate(self, code: u8) -> Self {
        Self { rate: code, ..self }
    }

    /// The traffic class, which is the IP type of service on RoCE v2.
    pub fn traffic_class(self, traffic_class: u8) -> Self {
        Self { traffic_class, ..self }
    }

    /// The flow label; the low 20 bits count.
    pub fn flow_label(self, label: u32) -> Self {
        Self { flow_label: label & 0xf_ffff, ..self }
    }

    /// The hop limit. Above 1, an InfiniBand path is routed by GID.
    pub fn hop_limit(self, hop_limit: u8) -> Self {
        Self { hop_limit, ..self }
    }

    /// This path, with a queue pair's traffic class unless it has one of its own.
    pub(crate) fn or_traffic_class(self, traffic_class: Option<u8>) -> Self {
        match (self.traffic_class, traffic_class) {
            (0, Some(traffic_class)) => Self { traffic_class, ..self },
            _ => self,
        }
    }
}
