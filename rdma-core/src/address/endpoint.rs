//! What two queue pairs exchange to connect by hand.

use std::fmt;
use std::num::NonZeroU32;
use std::str::FromStr;

use super::line::{Line, serde_as_text};
use super::{Gid, Lid, LinkLayer, Mtu, Path};
use crate::error::{Error, Result};

const FORMAT: &str = "rdma1";

/// Everything that a peer needs to [connect](crate::QueuePair::connect) to a queue pair.
///
/// It travels as one line of text, through `Display` and `FromStr` (or serde, with that feature):
///
/// ```
/// let text = "rdma1,qp=17,psn=4660,gid=::ffff:192.0.2.1,lid=0,mtu=1024,reads=16,link=ethernet";
/// let endpoint: rdma_core::Endpoint = text.parse()?;
/// assert_eq!(endpoint.to_string(), text);
/// # Ok::<_, rdma_core::Error>(())
/// ```
///
/// `psn` is the first sequence number that the queue pair sends, and `reads` how many READs it
/// serves at once. An embedded queue pair adds `udp`, its port, and `shm`, by which a peer on the
/// same host finds it. Unknown keys are ignored.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Endpoint {
    pub(crate) number: u32,
    pub(crate) first_psn: u32,
    pub(crate) gid: Gid,
    pub(crate) lid: Lid,
    pub(crate) mtu: Mtu,
    pub(crate) reads: u8,
    pub(crate) udp_port: Option<u16>,
    pub(crate) rendezvous: Option<NonZeroU32>,
    pub(crate) link_layer: LinkLayer,
    pub(crate) path: Path,
}

impl Endpoint {
    /// The queue pair's number.
    pub fn number(&self) -> u32 {
        self.number
    }

    /// The sequence number of the first packet that the queue pair sends.
    pub fn first_psn(&self) -> u32 {
        self.first_psn
    }

    /// The port's GID.
    pub fn gid(&self) -> Gid {
        self.gid
    }

    /// The port's LID, on InfiniBand.
    pub fn lid(&self) -> Option<Lid> {
        (self.link_layer == LinkLayer::InfiniBand).then_some(self.lid)
    }

    /// The port's MTU.
    pub fn mtu(&self) -> Mtu {
        self.mtu
    }

    /// The port's link layer.
    pub fn link_layer(&self) -> LinkLayer {
        self.link_layer
    }

    /// This endpoint, reached along `path`. A path is one end's view, and is not serialised.
    #[must_use]
    pub fn with_path(self, path: Path) -> Self {
        Self { path, ..self }
    }

    pub(crate) fn mtu_towards(&self, peer: &Self) -> Mtu {
        self.mtu.min(peer.mtu).min(peer.path.mtu.unwrap_or(Mtu::MAX))
    }

    pub(crate) fn check_peer(&self, peer: &Self) -> Result<()> {
        let (ours, theirs) = (self.gid.to_ip(), peer.gid.to_ip());
        let problem = if self.link_layer != peer.link_layer {
            format!("it is on {}, and this port on {}", peer.link_layer, self.link_layer)
        } else if peer.lid() == Some(Lid::new(0)) {
            "it has no LID; check that a subnet manager runs".to_owned()
        } else if self.link_layer != LinkLayer::Ethernet {
            return Ok(());
        } else if ours.is_ipv4() != theirs.is_ipv4() || ours.is_loopback() != theirs.is_loopback() {
            format!("{ours} cannot reach it; choose both GIDs with `QueuePairOptions::gid`")
        } else {
            return Ok(());
        };
        Err(Error::invalid(format!("cannot connect to the endpoint at {theirs}: {problem}")))
    }
}

impl fmt::Display for Endpoint {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { number, first_psn, gid, lid, mtu, reads, .. } = self;
        write!(
            f,
            "{FORMAT},qp={number},psn={first_psn},gid={gid},lid={lid},mtu={mtu},reads={reads}"
        )?;
        if let Some(port) = self.udp_port {
            write!(f, ",udp={port}")?;
        }
        if let Some(rendezvous) = self.rendezvous {
            write!(f, ",shm={rendezvous}")?;
        }
        // The link layer comes last. Unlike a number it does not parse when cut short, so a line
        // that was truncated is noticed.
        write!(f, ",link={}", self.link_layer)
    }
}

impl FromStr for Endpoint {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let fields = Line::split(text, FORMAT, "endpoint")?;
        Ok(Self {
            number: fields.number("qp")?,
            first_psn: fields.number("psn")?,
            gid: fields.get("gid", |text| text.parse().ok())?,
            lid: fields.get("lid", |text| text.parse().ok())?,
            mtu: fields.get("mtu", |text| {
                let bytes = text.parse().ok()?;
                Mtu::at_most(bytes).filter(|mtu| mtu.bytes() == bytes)
            })?,
            reads: fields.get("reads", |text| text.parse().ok())?,
            udp_port: fields.udp_port()?,
            rendezvous: fields.optional("shm", |text| text.parse().ok())?,
            link_layer: fields.link_layer()?,
            path: Path::default(),
        })
    }
}

serde_as_text!(Endpoint);

#[cfg(test)]
mod tests {
    use super::*;

    const EMBEDDED: &str = "rdma1,qp=17,psn=9,gid=::ffff:127.0.0.1,lid=0,mtu=4096,reads=16,udp=40000,shm=7,link=ethernet";
    const INFINIBAND: &str = "rdma1,qp=2,psn=0,gid=fe80::1,lid=7,mtu=2048,reads=4,link=infiniband";

    fn parse(text: &str) -> Endpoint {
        text.parse().unwrap()
    }

    #[test]
    fn text_round_trips_however_it_was_carried() {
        for text in [EMBEDDED, INFINIBAND] {
            assert_eq!(parse(text).to_string(), text);
            let carried = format!("\u{feff} {}, later=1\r\n", text.replace(',', ", "));
            assert_eq!(parse(&carried), parse(text));
        }
        assert_eq!(parse(INFINIBAND).lid(), Some(Lid::new(7)));
        assert_eq!(parse(EMBEDDED).lid(), None);
    }

    #[test]
    fn no_truncation_parses() {
        assert!((0..EMBEDDED.len()).all(|len| EMBEDDED[..len].parse::<Endpoint>().is_err()));
    }

    #[test]
    fn a_bad_field_is_named() {
        for (good, bad, named) in [
            ("qp=17", "qp=16777216", "`qp`"),
            ("mtu=4096", "mtu=1500", "`mtu`"),
            ("udp=40000", "udp=0", "`udp`"),
            ("shm=7", "shm=x", "`shm`"),
            ("psn=9", "psn=9,psn=8", "twice"),
        ] {
            let error = EMBEDDED.replace(good, bad).parse::<Endpoint>().unwrap_err();
            assert!(error.to_string().contains(named), "{error}");
        }
    }

    #[test]
    fn peers_agree_on_the_smaller_mtu() {
        let (large, small) = (parse(EMBEDDED), parse(&EMBEDDED.replace("4096", "1024")));
        assert_eq!(large.mtu_towards(&small).bytes(), 1024);
        assert_eq!(small.mtu_towards(&large).bytes(), 1024);
        assert_eq!(large.mtu_towards(&small.with_path(Path::new().mtu(Mtu::MIN))), Mtu::MIN);
    }

    #[test]
    fn an_endpoint_that_cannot_be_reached_is_refused() {
        let (embedded, infiniband) = (parse(EMBEDDED), parse(INFINIBAND));
        assert!(infiniband.check_peer(&infiniband).is_ok());
        assert!(embedded.check_peer(&infiniband).is_err());
        assert!(infiniband.check_peer(&parse(&INFINIBAND.replace("lid=7", "lid=0"))).is_err());
        assert!(embedded.check_peer(&parse(&EMBEDDED.replace("127.0.0.1", "192.0.2.1"))).is_err());
    }
}
