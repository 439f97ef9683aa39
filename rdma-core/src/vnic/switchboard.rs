//! Finds the port for each incoming packet.

use std::ops::Range;
use std::sync::Arc;

use super::ethernet::FRAME_OVERHEAD;
use super::{Fault, PortConfig, VirtualPort};
use crate::error::{Error, Result};
use crate::wire::vnic::{self, Malformed};

/// The ports that share a carrier, each on its own virtual switch. Clones share the same ports. The
/// [module's documentation](super) has an example.
#[derive(Clone, Debug)]
pub struct Switchboard(Arc<[VirtualPort]>);

impl Switchboard {
    /// The most ports on one carrier.
    pub const MAX_PORTS: usize = 32;

    /// Makes a port for each configuration, for a carrier whose packets have up to `max_packet_len`
    /// bytes.
    ///
    /// # Errors
    ///
    /// Fails with [`InvalidInput`](crate::ErrorKind::InvalidInput) if there are no configurations
    /// or more than [`MAX_PORTS`](Self::MAX_PORTS), if one is out of range, if two forward on the
    /// same switch, or if the packets are too short for the smallest MTU.
    pub fn new(
        configs: impl IntoIterator<Item = PortConfig>,
        max_packet_len: usize,
    ) -> Result<Self> {
        let configs: Vec<_> = configs.into_iter().take(Self::MAX_PORTS + 1).collect();
        if !(1..=Self::MAX_PORTS).contains(&configs.len()) {
            return Err(Error::invalid(format!("a carrier has 1 to {} ports", Self::MAX_PORTS)));
        }
        let max_mtu = vnic::max_frame_len(max_packet_len).saturating_sub(FRAME_OVERHEAD);
        if max_mtu < PortConfig::MIN_MTU.into() {
            let message = format!("packets of {max_packet_len} bytes are too short for Ethernet");
            return Err(Error::invalid(message));
        }
        Ok(Self(VirtualPort::group(configs, max_mtu)?.into()))
    }

    /// The ports, in the order of their configurations.
    pub fn ports(&self) -> &[VirtualPort] {
        &self.0
    }

    /// Returns the index of the port that a packet is for, and the range of its frame within it.
    ///
    /// A packet that no port accepts gives `None`, and is counted as a drop. An accepted frame is
    /// not counted: call [`VirtualPort::count_received`] once it has been delivered.
    #[inline]
    pub fn decapsulate(&self, packet: &[u8]) -> Option<(usize, Range<usize>)> {
        let (port, fault, frame_len) = match vnic::decapsulate(packet) {
            Err(Malformed::Truncated) => (&self.0[0], Fault::RxTruncated, 0),
            Err(Malformed::Foreign) => (&self.0[0], Fault::RxForeign, 0),
            Ok((header, frame)) => {
                let mut refusal = (&self.0[0], Fault::RxBadSwitchId, 0);
                for (index, port) in self.0.iter().enumerate() {
                    let Some(verdict) = port.check_received(&header, frame.len()) else { continue };
                    let Err(fault) = verdict else { return Some((index, frame)) };
                    refusal = (port, fault, frame.len());
                    // A port that is not forwarding may have the same switch id as a later one that
                    // is, so keep looking.
                    if fault != Fault::RxDropState {
                        break;
                    }
                }
                refusal
            }
        };
        port.count_refused(fault, frame_len);
        None
    }
}
