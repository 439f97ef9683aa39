//! Where a datagram goes, or came from.

use std::fmt;
use std::str::FromStr;

use super::line::{Line, serde_as_text};
use super::{Gid, Lid, LinkLayer, Path};
use crate::error::{Error, Result};

const FORMAT: &str = "rdma-ud1";

/// The address of a [`DatagramPair`](crate::DatagramPair).
///
/// It travels as one line of text, as an [`Endpoint`](crate::Endpoint) does:
///
/// ```
/// let address = rdma_core::DatagramAddress::roce("192.0.2.1".parse()?, 17);
/// let text = "rdma-ud1,qp=17,q_key=286331153,gid=::ffff:192.0.2.1,lid=0,link=ethernet";
/// assert_eq!(address.to_string(), text);
/// assert_eq!(address, text.parse()?);
/// # Ok::<_, rdma_core::Error>(())
/// ```
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[must_use]
pub struct DatagramAddress {
    pub(crate) number: u32,
    pub(crate) q_key: u32,
    pub(crate) gid: Gid,
    pub(crate) lid: Lid,
    pub(crate) udp_port: Option<u16>,
    pub(crate) link_layer: LinkLayer,
    pub(crate) path: Path,
}

impl DatagramAddress {
    /// The queue key of pairs and addresses that are given none, and of stock verbs programs.
    pub const DEFAULT_Q_KEY: u32 = 0x1111_1111;

    /// Queue pair `number` at `gid`, on Ethernet.
    pub fn roce(gid: Gid, number: u32) -> Self {
        Self {
            number,
            q_key: Self::DEFAULT_Q_KEY,
            gid,
            lid: Lid::new(0),
            udp_port: None,
            link_layer: LinkLayer::Ethernet,
            path: Path::default(),
        }
    }

    /// Queue pair `number` at `lid`, in this InfiniBand subnet.
    pub fn infiniband(lid: Lid, number: u32) -> Self {
        Self { lid, link_layer: LinkLayer::InfiniBand, ..Self::roce(Gid::new([0; 16]), number) }
    }

    /// This address with another queue key. A pair takes only datagrams that have its own.
    pub fn with_q_key(self, q_key: u32) -> Self {
        Self { q_key, ..self }
    }

    /// This address on an embedded provider that has `port` instead of RoCE's 4791.
    pub fn with_udp_port(self, port: u16) -> Self {
        Self { udp_port: Some(port).filter(|&port| port != super::ROCE_PORT), ..self }
    }

    /// This address, reached along `path`. A path is one end's view, and is not serialised.
    pub fn with_path(self, path: Path) -> Self {
        Self { path, ..self }
    }

    /// The queue pair's number.
    pub fn number(&self) -> u32 {
        self.number
    }

    /// The queue key.
    pub fn q_key(&self) -> u32 {
        self.q_key
    }

    /// The port's GID. Within an InfiniBand subnet, senders need not give one.
    pub fn gid(&self) -> Option<Gid> {
        (self.gid.octets() != [0; 16]).then_some(self.gid)
    }

    /// The port's LID, on InfiniBand.
    pub fn lid(&self) -> Option<Lid> {
        (self.link_layer == LinkLayer::InfiniBand).then_some(self.lid)
    }

    /// The UDP port, if it is not RoCE's own.
    pub fn udp_port(&self) -> Option<u16> {
        self.udp_port
    }
}

impl fmt::Display for DatagramAddress {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { number, q_key, gid, lid, .. } = self;
        write!(f, "{FORMAT},qp={number},q_key={q_key},gid={gid},lid={lid}")?;
        self.udp_port.map_or(Ok(()), |port| write!(f, ",udp={port}"))?;
        write!(f, ",link={}", self.link_layer)
    }
}

impl FromStr for DatagramAddress {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let line = Line::split(text, FORMAT, "datagram address")?;
        let address = Self {
            q_key: line.get("q_key", |text| text.parse().ok())?,
            lid: line.get("lid", |text| text.parse().ok())?,
            link_layer: line.link_layer()?,
            ..Self::roce(line.get("gid", |text| text.parse().ok())?, line.number("qp")?)
        };
        Ok(line.udp_port()?.map_or(address, |port| address.with_udp_port(port)))
    }
}

serde_as_text!(DatagramAddress);

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn text_round_trips_and_no_truncation_parses() {
        let embedded = DatagramAddress::roce("::1".parse().unwrap(), 9).with_udp_port(40_000);
        for address in [embedded, DatagramAddress::infiniband(Lid::new(7), 2).with_q_key(5)] {
            let text = address.to_string();
            assert_eq!(format!("\u{feff}{text}\r\n").parse::<DatagramAddress>().unwrap(), address);
            assert!((0..text.len()).all(|len| text[..len].parse::<DatagramAddress>().is_err()));
        }
    }
}
