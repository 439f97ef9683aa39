//! A port that discovery found, and how fast its link is and could be.

use rdma_core::{Guid, Lid};

use super::End;
use crate::attributes::{LinkSpeed, LinkWidth, MellanoxPortInfo, PortInfo};
use crate::message::DirectedRoute;

const WIDTHS_WIDEST_FIRST: [LinkWidth; 5] =
    [LinkWidth::X12, LinkWidth::X8, LinkWidth::X4, LinkWidth::X2, LinkWidth::X1];
const SPEEDS_FASTEST_FIRST: [LinkSpeed; 9] = [
    LinkSpeed::XDR,
    LinkSpeed::NDR,
    LinkSpeed::HDR,
    LinkSpeed::EDR,
    LinkSpeed::FDR,
    LinkSpeed::FDR10,
    LinkSpeed::QDR,
    LinkSpeed::DDR,
    LinkSpeed::SDR,
];

/// One port of a [`Node`](super::Node), whether its link is up or down.
#[derive(Clone, Debug)]
pub struct Port {
    pub(super) number: u8,
    pub(super) info: PortInfo,
    /// The route by which `info` was read.
    pub(super) route: DirectedRoute,
    pub(super) mellanox: Option<MellanoxPortInfo>,
    pub(super) guid: Option<Guid>,
    pub(super) lid: Option<Lid>,
    pub(super) peer: Option<End>,
    pub(super) better_width: Option<LinkWidth>,
    pub(super) better_speed: Option<LinkSpeed>,
}

impl Port {
    pub(super) fn new(number: u8, info: PortInfo, route: DirectedRoute) -> Self {
        Self {
            number,
            info,
            route,
            mellanox: None,
            guid: None,
            lid: None,
            peer: None,
            better_width: None,
            better_speed: None,
        }
    }

    /// The port's number on its node. A switch's port 0 is its management port, and has no cable.
    pub fn number(&self) -> u8 {
        self.number
    }

    /// The port's state and settings.
    pub fn info(&self) -> &PortInfo {
        &self.info
    }

    /// The port's GUID, which a switch's ports share. An adapter tells it only through the port
    /// itself, so it is `None` if the port is down or is cabled to another fabric.
    pub fn guid(&self) -> Option<Guid> {
        self.guid
    }

    /// The LID that reaches the port in this fabric, which a switch's ports share. It is `None` if
    /// no subnet manager has assigned one, and wherever [`guid`](Self::guid) is.
    pub fn lid(&self) -> Option<Lid> {
        self.lid
    }

    /// The far end of the port's cable.
    pub fn peer(&self) -> Option<End> {
        self.peer
    }

    /// The speed in use. Unlike [`PortInfo::link_speed`], this tells FDR10 from QDR. It means
    /// nothing while the link is down.
    pub fn speed(&self) -> LinkSpeed {
        match &self.mellanox {
            Some(mellanox) if mellanox.is_fdr10_active() => LinkSpeed::FDR10,
            _ => self.info.link_speed(),
        }
    }

    /// The greatest width that both ends of the cable support, if the link is narrower than that.
    pub fn better_width(&self) -> Option<LinkWidth> {
        self.better_width
    }

    /// The greatest speed that both ends of the cable support, if the link is slower than that.
    pub fn better_speed(&self) -> Option<LinkSpeed> {
        self.better_speed
    }

    /// The width and the speed that a link to `peer` could have, where they beat those in use.
    pub(super) fn better_with(&self, peer: &Self) -> (Option<LinkWidth>, Option<LinkSpeed>) {
        let widths = self.info.link_width_supported() & peer.info.link_width_supported();
        let width = best_above(&WIDTHS_WIDEST_FIRST, self.info.link_width_active(), |width| {
            widths & width.code() != 0
        });
        let speed = best_above(&SPEEDS_FASTEST_FIRST, self.speed(), |speed| {
            self.supports(speed) && peer.supports(speed)
        });
        (width, speed)
    }

    fn supports(&self, speed: LinkSpeed) -> bool {
        match speed {
            LinkSpeed::FDR10 => self.mellanox.as_ref().is_some_and(|info| info.supports_fdr10()),
            speed => self.info.supports_speed(speed),
        }
    }
}

/// The first supported value that `ranking` puts before `active`. An active value that is not in
/// the ranking is newer than this crate, so nothing is known to beat it.
fn best_above<T: Copy + PartialEq>(
    ranking: &[T],
    active: T,
    is_supported: impl Fn(T) -> bool,
) -> Option<T> {
    let rank = ranking.iter().position(|&value| value == active)?;
    ranking[..rank].iter().copied().find(|&value| is_supported(value))
}
