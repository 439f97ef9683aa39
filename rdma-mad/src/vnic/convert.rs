//! Conversions between the Ethernet Manager's attributes and a port's own types.

use rdma_core::vnic::{
    Cast, ExtendedLid, Fault, Interface, MacEntry, MacTable, PortConfig, ServiceClass, Statistics,
    Traffic,
};
use rdma_core::{Mac, Result};

use super::{
    ErrorCounters, MacTableEntry, PortIdentity, SummaryCounters, TrafficCounters, VeswPortInfo,
};

/// The limit that Linux's driver reports. Source entries have no effect here, so it is not
/// enforced.
const MAX_SOURCE_ENTRIES: u16 = 256;
const SOURCE_BIT: u32 = 1 << 5;

impl VeswPortInfo {
    /// Fills in every field that reflects the port. Fields that are only stored are left as they
    /// are.
    pub(super) fn describe(&mut self, config: &PortConfig, interface: &Interface) {
        let state = |forwards| if forwards { Self::FORWARDING } else { Self::DROP_ALL };
        self.vesw_id = config.switch_id().into();
        self.def_port_mask = config.default_mask().into();
        self.pkey = config.p_key().into();
        self.u_mcast_dlid = config.multicast_lid().get().into();
        self.u_ucast_dlid = config.default_lids().map(|lid| lid.get().into());
        self.rc = config.routing_control().into();
        self.eth_mtu = config.mtu().into();
        self.link_status = if interface.is_up() { 1 } else { 2 };
        self.base_mac = config.mac().octets();
        self.config_state = state(config.is_forwarding());
        self.oper_state = state(config.is_forwarding() && interface.is_up());
        self.max_mac_table_entries = (MacTable::ROWS as u16).into();
        self.max_source_mac_entries = MAX_SOURCE_ENTRIES.into();
        self.encap_slid = config.lid().get().into();
        self.unicast_generation = interface.generation(Cast::Unicast).into();
        self.multicast_generation = interface.generation(Cast::Multicast).into();
        for (cast, priority, sc, vl) in self.classes() {
            let class = config.class(cast, priority);
            (*sc, *vl) = (class.sc(), class.vl());
        }
    }

    /// Returns `config` with the changes that a Set of this attribute makes.
    pub(super) fn apply(mut self, mut config: PortConfig) -> Result<PortConfig> {
        for (cast, priority, sc, vl) in self.classes() {
            config = config.with_class(cast, priority, ServiceClass::new(*sc, *vl)?);
        }
        let mut default_lids = config.default_lids();
        for (lid, value) in default_lids.iter_mut().zip(self.u_ucast_dlid) {
            *lid = ExtendedLid::new(value.get())?;
        }
        Ok(config
            .with_switch_id(self.vesw_id.get() & PortConfig::MAX_SWITCH_ID)
            .with_default_mask(self.def_port_mask.get())
            .with_p_key(self.pkey.get())
            .with_multicast_lid(ExtendedLid::new(self.u_mcast_dlid.get())?)
            .with_default_lids(default_lids)
            .with_routing_control(self.rc.get())
            .with_mtu(self.eth_mtu.get())
            .with_mac(Mac::new(self.base_mac))
            .with_forwarding(self.config_state == Self::FORWARDING)
            .with_lid(ExtendedLid::new(self.encap_slid.get())?))
    }

    /// The SC and the VL of each kind of frame.
    fn classes(&mut self) -> impl Iterator<Item = (Cast, Option<u8>, &mut u8, &mut u8)> {
        let casts = [
            (Cast::Unicast, &mut self.pcp_to_sc_uc, &mut self.pcp_to_vl_uc, &mut self.non_vlan_uc),
            (
                Cast::Multicast,
                &mut self.pcp_to_sc_mc,
                &mut self.pcp_to_vl_mc,
                &mut self.non_vlan_mc,
            ),
        ];
        casts.into_iter().flat_map(|(cast, scs, vls, [sc, vl])| {
            let tagged = (0..).zip(scs.iter_mut().zip(vls));
            tagged
                .map(move |(pcp, (sc, vl))| (cast, Some(pcp), sc, vl))
                .chain([(cast, None, sc, vl)])
        })
    }
}

impl From<MacEntry> for MacTableEntry {
    fn from(entry: MacEntry) -> Self {
        let word = entry.dlid().get() << 8 | if entry.is_source() { SOURCE_BIT } else { 0 };
        Self { mac: entry.mac().octets(), mask: entry.mask().octets(), word: word.into() }
    }
}

impl From<MacTableEntry> for MacEntry {
    fn from(MacTableEntry { mac, mask, word }: MacTableEntry) -> Self {
        Self::new(Mac::new(mac), ExtendedLid::from_low_bits(word.get() >> 8))
            .with_mask(Mac::new(mask))
            .with_source(word.get() & SOURCE_BIT != 0)
    }
}

impl SummaryCounters {
    pub(super) fn of(port: PortIdentity, statistics: &Statistics) -> Self {
        let (tx, rx) = (statistics.tx(), statistics.rx());
        let group = |traffic: &Traffic| TrafficCounters {
            unicast: traffic.unicast().into(),
            mcastbcast: traffic.mcastbcast().into(),
            untagged: traffic.untagged().into(),
            vlan: traffic.vlan().into(),
            sizes: traffic.sizes().map(Into::into),
        };
        let mut all = Self::default();
        (all.port, all.tx, all.rx) = (port, group(tx), group(rx));
        (all.tx_errors, all.rx_errors) = (tx.errors().into(), rx.errors().into());
        (all.tx_packets, all.rx_packets) = (tx.packets().into(), rx.packets().into());
        (all.tx_bytes, all.rx_bytes) = (tx.bytes().into(), rx.bytes().into());
        all
    }
}

impl ErrorCounters {
    pub(super) fn of(port: PortIdentity, statistics: &Statistics) -> Self {
        let count = |fault| statistics.dropped(fault).into();
        let mut all = Self::default();
        (all.port, all.tx_errors) = (port, statistics.tx().errors().into());
        all.tx_dlid_zero = count(Fault::TxDlidZero);
        all.tx_drop_state = count(Fault::TxDropState);
        all.tx_logic = all.tx_errors - all.tx_dlid_zero - all.tx_drop_state;
        all.rx_errors = statistics.rx().errors().into();
        all.rx_bad_veswid = count(Fault::RxBadSwitchId);
        all.rx_runt = count(Fault::RxRunt);
        all.rx_oversize = count(Fault::RxOversize);
        all.rx_drop_state = count(Fault::RxDropState);
        all.rx_logic =
            all.rx_errors - all.rx_bad_veswid - all.rx_runt - all.rx_oversize - all.rx_drop_state;
        all
    }
}
