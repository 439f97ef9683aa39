//! Which frames a queue takes, and from where.

use crate::address::Mac;
use crate::description::{Capabilities, DeviceInfo};
use crate::error::{Error, Result};
use crate::options::QueuePairOptions;

/// How to make a [`RawPacketPair`](crate::RawPacketPair) or a [`HashingPair`](crate::HashingPair).
///
/// Without a [`destination`](Self::destination) or [`everything`](Self::everything), nothing is
/// received.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[must_use]
pub struct FrameOptions {
    pub(crate) pair: QueuePairOptions,
    pub(crate) interface: Option<String>,
    pub(crate) strip_cvlan: bool,
    pub(crate) destinations: Vec<Mac>,
    pub(crate) everything: bool,
}

impl FrameOptions {
    const MAX_DESTINATIONS: usize = 32;

    /// The defaults.
    pub fn new() -> Self {
        Self::default()
    }

    /// The depths, segments, inline limit and port.
    pub fn queue_pair(self, pair: QueuePairOptions) -> Self {
        Self { pair, ..self }
    }

    /// The network interface, such as `eth0`. The embedded provider needs one. On an adapter it
    /// stands for the port that it belongs to.
    pub fn interface(self, name: impl Into<String>) -> Self {
        Self { interface: Some(name.into()), ..self }
    }

    /// Whether a frame's outer customer tag (0x8100) is taken out of it. A completion queue with
    /// [`Fields::CVLAN`](crate::Fields::CVLAN) then reports the tag. Off by default.
    pub fn strip_cvlan(self, strip_cvlan: bool) -> Self {
        Self { strip_cvlan, ..self }
    }

    /// Also receives the frames for `mac`, of up to 32. An adapter steers them away from the
    /// kernel, and the embedded provider takes copies.
    pub fn destination(mut self, mac: Mac) -> Self {
        if !self.destinations.contains(&mac) {
            self.destinations.push(mac);
        }
        self
    }

    /// Receives a copy of every frame that arrives. Adapters may add those that leave.
    pub fn everything(self) -> Self {
        Self { everything: true, ..self }
    }

    pub(crate) fn check_for(&self, device: &DeviceInfo) -> Result<()> {
        device.require(Capabilities::RAW_PACKETS)?;
        if self.strip_cvlan {
            device.require(Capabilities::CVLAN_STRIPPING)?;
        }
        let (count, limit) = (self.destinations.len(), Self::MAX_DESTINATIONS);
        if count > limit {
            let message = format!("{count} destinations are past the limit of {limit}");
            return Err(Error::invalid(format!("{message}; receive `everything`")));
        }
        if self.pair.traffic_class.is_some() {
            return Err(Error::invalid(
                "`traffic_class` does not apply to frames, which carry their own headers",
            ));
        }
        self.pair.check_unconnected()?;
        self.pair.check_for(device)
    }
}
