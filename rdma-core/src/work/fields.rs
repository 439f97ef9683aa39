//! The optional fields of a completion.

use std::fmt;

use crate::error::{Error, Result};

bitflags::bitflags! {
    /// What a completion queue can be asked to report beyond the usual.
    #[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
    pub struct Fields: u8 {
        /// [`Completion::cvlan`](crate::Completion::cvlan)
        const CVLAN = 1;
        /// [`Completion::timestamp`](crate::Completion::timestamp)
        const TIMESTAMP = 1 << 1;
        /// [`Completion::wall_clock`](crate::Completion::wall_clock)
        const WALL_CLOCK = 1 << 2;
    }
}

/// The control information of an IEEE 802.1Q tag.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct VlanTag(u16);

impl VlanTag {
    /// The EtherType that a customer tag follows.
    pub const ETHER_TYPE: u16 = 0x8100;

    /// A tag for VLAN `id` (0 to 4095) at `priority` (0 to 7).
    ///
    /// # Errors
    ///
    /// `InvalidInput` if either is out of its range.
    pub fn new(id: u16, priority: u8, drop_eligible: bool) -> Result<Self> {
        if id > 0xfff || priority > 7 {
            return Err(Error::invalid(format!(
                "a VLAN tag has an id up to 4095 and a priority up to 7, not {id} and {priority}"
            )));
        }
        Ok(Self(u16::from(priority) << 13 | u16::from(drop_eligible) << 12 | id))
    }

    /// The tag that these 16 bits stand for in a frame.
    pub const fn from_tci(tci: u16) -> Self {
        Self(tci)
    }

    /// The 16 bits that follow the EtherType in a frame.
    pub const fn tci(self) -> u16 {
        self.0
    }

    /// The VLAN. 0 means that the tag gives only a priority.
    pub const fn id(self) -> u16 {
        self.0 & 0xfff
    }

    /// The priority code point, 0 to 7.
    pub const fn priority(self) -> u8 {
        (self.0 >> 13) as u8
    }

    /// Whether the frame may be dropped first under congestion.
    pub const fn is_drop_eligible(self) -> bool {
        self.0 & 1 << 12 != 0
    }
}

impl fmt::Display for VlanTag {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let droppable = if self.is_drop_eligible() { ", drop-eligible" } else { "" };
        write!(f, "VLAN {}, priority {}{droppable}", self.id(), self.priority())
    }
}

impl fmt::Debug for VlanTag {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "VlanTag({self})")
    }
}

/// A reading of a device's free-running [`Clock`](crate::Clock). Only differences mean anything.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Timestamp(u64);

impl Timestamp {
    /// The reading of `ticks`.
    pub const fn from_ticks(ticks: u64) -> Self {
        Self(ticks)
    }

    /// The device's own count.
    pub const fn ticks(self) -> u64 {
        self.0
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_tag_has_the_standard_layout() {
        let tag = VlanTag::from_tci(0xb064);
        assert_eq!((tag.id(), tag.priority(), tag.is_drop_eligible()), (100, 5, true));
        assert_eq!(VlanTag::new(100, 5, true).unwrap(), tag);
        assert!(VlanTag::new(4096, 0, false).is_err() && VlanTag::new(0, 8, false).is_err());
    }
}
