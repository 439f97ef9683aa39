//! A port's configuration.

use super::{ExtendedLid, MacTable};
use crate::address::Mac;
use crate::error::{Error, Result};

/// Whether a frame is addressed to one station or to many.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Cast {
    /// The frame is for one station.
    Unicast,
    /// The frame is for a multicast group, or is a broadcast.
    Multicast,
}

/// The fabric's service class (SC) for some frames, and their virtual lane (VL).
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct ServiceClass {
    sc: u8,
    vl: u8,
}

impl ServiceClass {
    /// Pairs a service class with a virtual lane.
    ///
    /// # Errors
    ///
    /// Fails with [`InvalidInput`](crate::ErrorKind::InvalidInput) if either is above 31.
    pub fn new(sc: u8, vl: u8) -> Result<Self> {
        if sc.max(vl) > 31 {
            let message = format!("an SC and a VL are each from 0 to 31, not {sc} and {vl}");
            return Err(Error::invalid(message));
        }
        Ok(Self { sc, vl })
    }

    /// The service class, which the packet's header carries.
    pub fn sc(self) -> u8 {
        self.sc
    }

    /// The virtual lane, which is passed to the carrier.
    pub fn vl(self) -> u8 {
        self.vl
    }
}

macro_rules! settings {
    ($($(#[$doc:meta])* $name:ident, $setter:ident: $type:ty;)*) => {
        /// The configuration of a VNIC port.
        ///
        /// [`new`](Self::new) gives one that works without an Ethernet Manager. The default is for
        /// a port that waits to be configured by one: all zeros, an MTU of 1500, and not
        /// forwarding.
        ///
        /// # Examples
        ///
        /// ```
        /// use rdma_core::vnic::PortConfig;
        ///
        /// let config = PortConfig::new("0x1a".parse()?, 7).with_p_key(0x8001).with_mtu(1400);
        /// assert_eq!(config.mac().to_string(), "02:00:07:1a:00:00");
        /// # Ok::<_, rdma_core::Error>(())
        /// ```
        #[derive(Clone, Debug)]
        #[must_use]
        pub struct PortConfig {
            $($name: $type,)*
            /// Indexed by cast and then by priority. The last column is for untagged frames.
            classes: [[ServiceClass; 9]; 2],
            mac_table: MacTable,
        }

        impl Default for PortConfig {
            fn default() -> Self {
                let (classes, mac_table) = Default::default();
                Self { $($name: Default::default(),)* classes, mac_table }.with_mtu(1500)
            }
        }

        impl PortConfig {$(
            $(#[$doc])*
            #[inline]
            pub fn $name(&self) -> $type {
                self.$name
            }

            #[doc = concat!("Sets [`", stringify!($name), "`](Self::", stringify!($name), ").")]
            pub fn $setter(self, $name: $type) -> Self {
                Self { $name, ..self }
            }
        )*}
    };
}

settings! {
    /// Whether frames pass. Otherwise all are dropped, in both directions.
    is_forwarding, with_forwarding: bool;
    /// The port's own LID.
    lid, with_lid: ExtendedLid;
    /// The virtual switch, from 0 to 4095.
    switch_id, with_switch_id: u16;
    /// The partition key. Its top bit marks a full member. Two limited members cannot talk to each
    /// other.
    p_key, with_p_key: u16;
    /// The interface's address.
    mac, with_mac: Mac;
    /// The upper limit of the interface's MTU, at least 68. The carrier may allow less.
    mtu, with_mtu: u16;
    /// The DLID of multicast and broadcast frames that the MAC table does not list.
    multicast_lid, with_multicast_lid: ExtendedLid;
    /// The DLIDs of unicast frames whose destination is not in the MAC table, and is not a locally
    /// administered address, which would contain its LID.
    default_lids, with_default_lids: [ExtendedLid; 16];
    /// Which of the [`default_lids`](Self::default_lids) are in use, a bit for each. Flows are
    /// spread over those.
    default_mask, with_default_mask: u16;
    /// The header's RC field, in the low 3 bits of a nibble for each kind of frame. From the
    /// lowest: other, IPv4, IPv4 UDP, IPv4 TCP, IPv6, IPv6 TCP, IPv6 UDP.
    routing_control, with_routing_control: u32;
}

impl PortConfig {
    /// The smallest MTU, which is IPv4's.
    pub const MIN_MTU: u16 = 68;
    /// The largest id of a virtual switch.
    pub const MAX_SWITCH_ID: u16 = 0xfff;

    /// A forwarding port at `lid`, in the default partition, with as large an MTU as its carrier
    /// allows.
    ///
    /// Its MAC address is locally administered and contains its LID, so peers need no MAC table.
    /// Multicast frames, and frames for a vendor-assigned address, go to the multicast LID
    /// 0xf00001.
    pub fn new(lid: ExtendedLid, switch_id: u16) -> Self {
        let broadcast = ExtendedLid::from_low_bits(0xf0_0001);
        let ([a, b], [c, d, e, _]) = (switch_id.to_be_bytes(), lid.get().to_le_bytes());
        Self {
            is_forwarding: true,
            lid,
            switch_id,
            p_key: 0xffff,
            mac: Mac::new([2, a, b, c, d, e]),
            mtu: u16::MAX,
            multicast_lid: broadcast,
            default_lids: [broadcast; 16],
            default_mask: 1,
            ..Self::default()
        }
    }

    /// The service class of frames whose VLAN tag has `priority`, or of untagged frames if that is
    /// `None`. Only the priority's low 3 bits are used.
    #[inline]
    pub fn class(&self, cast: Cast, priority: Option<u8>) -> ServiceClass {
        self.classes[cast as usize][column(priority)]
    }

    /// Sets a [`class`](Self::class).
    pub fn with_class(mut self, cast: Cast, priority: Option<u8>, class: ServiceClass) -> Self {
        self.classes[cast as usize][column(priority)] = class;
        self
    }

    /// The table that is consulted first for every frame.
    #[inline]
    pub fn mac_table(&self) -> &MacTable {
        &self.mac_table
    }

    /// Sets [`mac_table`](Self::mac_table).
    pub fn with_mac_table(self, mac_table: MacTable) -> Self {
        Self { mac_table, ..self }
    }

    pub(super) fn check(&self) -> Result<()> {
        let Self { lid, switch_id, p_key, mac, mtu, .. } = *self;
        let problem = if switch_id > Self::MAX_SWITCH_ID {
            format!("a switch's id is from 0 to {}, not {switch_id}", Self::MAX_SWITCH_ID)
        } else if mtu < Self::MIN_MTU {
            format!("an MTU is at least {}, not {mtu}", Self::MIN_MTU)
        } else if mac.is_multicast() {
            format!("{mac} is a group's address, so a port cannot have it")
        } else if self.is_forwarding && !lid.is_unicast() {
            format!("a port's LID is from 1 to 0xefffff, not {lid}")
        } else if self.is_forwarding && p_key & 0x7fff == 0 {
            format!("the P_Key {p_key:#06x} names no partition; the default one is 0xffff")
        } else {
            return Ok(());
        };
        Err(Error::invalid(problem))
    }
}

#[inline]
fn column(priority: Option<u8>) -> usize {
    priority.map_or(8, |priority| usize::from(priority & 7))
}
