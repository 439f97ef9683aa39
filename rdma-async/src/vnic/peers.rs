//! The table from LID to address, which does the work of a fabric's switches.

use std::collections::{BTreeMap, HashSet};

use rdma_core::{AddressHandle, DatagramAddress, Error, ErrorKind, Result};
use rustc_hash::FxHashMap;

use super::ExtendedLid;

/// Where a [`DatagramCarrier`](super::DatagramCarrier) sends each LID's packets.
///
/// A multicast packet is sent once to the carrier of each member of its group, or of every peer if
/// its LID has no group. A carrier never sends one to itself, so every host can use the same table.
///
/// # Examples
///
/// ```
/// use rdma_async::vnic::{DatagramCarrier, Peers};
///
/// let (two, three) = ("2".parse()?, "3".parse()?);
/// let peers = Peers::new()
///     .peer(two, DatagramCarrier::address_at("192.0.2.2:4791".parse()?))
///     .peer(three, DatagramCarrier::address_at("192.0.2.3:4791".parse()?))
///     .group("0xf00002".parse()?, [two, three]);
/// # Ok::<_, Box<dyn std::error::Error>>(())
/// ```
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct Peers {
    addresses: BTreeMap<ExtendedLid, DatagramAddress>,
    groups: BTreeMap<ExtendedLid, Vec<ExtendedLid>>,
}

impl Peers {
    /// The most peers, and the most groups.
    pub const MAX: usize = 1024;

    /// An empty table.
    pub fn new() -> Self {
        Self::default()
    }

    /// Adds or replaces the port at `lid`, which must be a unicast LID. `address` is its carrier's.
    pub fn peer(mut self, lid: ExtendedLid, address: DatagramAddress) -> Self {
        self.addresses.insert(lid, address);
        self
    }

    /// Adds or replaces the group at the multicast `lid`. Its members must be peers.
    pub fn group(
        mut self,
        lid: ExtendedLid,
        members: impl IntoIterator<Item = ExtendedLid>,
    ) -> Self {
        self.groups.insert(lid, members.into_iter().collect());
        self
    }

    pub(super) fn addresses(&self) -> impl Iterator<Item = &DatagramAddress> {
        self.addresses.values()
    }

    pub(super) fn check(&self) -> Result<()> {
        let mut members = self.groups.values().flatten();
        let problem = if self.addresses.len().max(self.groups.len()) > Self::MAX {
            format!("a carrier has at most {0} peers and {0} groups", Self::MAX)
        } else if let Some(lid) = self.addresses.keys().find(|lid| !lid.is_unicast()) {
            format!("a peer's LID is from 1 to 0xefffff, not {lid}")
        } else if let Some(lid) = self.groups.keys().find(|lid| !lid.is_multicast()) {
            format!("a group's LID is from 0xf00000, not {lid}")
        } else if let Some(lid) = members.find(|lid| !self.addresses.contains_key(lid)) {
            format!("a group has the member {lid}, which is not a peer")
        } else {
            return Ok(());
        };
        Err(Error::new(ErrorKind::InvalidInput, problem))
    }
}

/// A validated [`Peers`] table, with an address handle for each destination.
#[derive(Debug, Default)]
pub(super) struct Routes {
    handles: FxHashMap<ExtendedLid, Vec<AddressHandle>>,
    all_peers: Vec<AddressHandle>,
}

impl Routes {
    pub fn new(
        peers: &Peers,
        own: DatagramAddress,
        prepare: impl Fn(&DatagramAddress) -> Result<AddressHandle>,
    ) -> Result<Self> {
        let mut ports = BTreeMap::new();
        for (lid, address) in &peers.addresses {
            let named = |error: Error| Error::new(error.kind(), format!("peer {lid}: {error}"));
            ports.insert(*lid, prepare(address).map_err(named)?);
        }
        let once_each = |members: &mut dyn Iterator<Item = &ExtendedLid>| {
            let mut seen = HashSet::from([own]);
            let handles = members.filter_map(|lid| ports.get(lid));
            handles.filter(|handle| seen.insert(*handle.address())).cloned().collect()
        };
        let groups =
            peers.groups.iter().map(|(lid, members)| (*lid, once_each(&mut members.iter())));
        let singles = ports.iter().map(|(lid, handle)| (*lid, vec![handle.clone()]));
        Ok(Self {
            handles: singles.chain(groups).collect(),
            all_peers: once_each(&mut ports.keys()),
        })
    }

    #[inline]
    pub fn to(&self, dlid: ExtendedLid) -> Option<&[AddressHandle]> {
        self.handles
            .get(&dlid)
            .or(dlid.is_multicast().then_some(&self.all_peers))
            .map(Vec::as_slice)
    }
}
