//! The table from MAC address to LID.

use rustc_hash::FxHashMap;

use super::ExtendedLid;
use crate::address::Mac;
use crate::error::{Error, Result};

/// A row of a [`MacTable`]. The default, with a MAC address of zeros, is an empty row.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[must_use]
pub struct MacEntry {
    mac: Mac,
    mask: Mac,
    dlid: ExtendedLid,
    is_source: bool,
}

impl MacEntry {
    /// An entry that sends the frames for `mac` to `dlid`. The address may be a multicast one.
    pub fn new(mac: Mac, dlid: ExtendedLid) -> Self {
        Self { mac, mask: Mac::BROADCAST, dlid, is_source: false }
    }

    /// Sets the mask that an Ethernet Manager gave. It is stored so that the manager can read it
    /// back, but is never applied.
    pub fn with_mask(self, mask: Mac) -> Self {
        Self { mask, ..self }
    }

    /// Marks the entry as one for a source address. An Ethernet Manager may store such entries, but
    /// they have no effect on forwarding.
    pub fn with_source(self, is_source: bool) -> Self {
        Self { is_source, ..self }
    }

    /// The address.
    pub fn mac(&self) -> Mac {
        self.mac
    }

    /// See [`with_mask`](Self::with_mask).
    pub fn mask(&self) -> Mac {
        self.mask
    }

    /// The LID to which the address's frames go. An entry with zero has no effect.
    pub fn dlid(&self) -> ExtendedLid {
        self.dlid
    }

    /// See [`with_source`](Self::with_source).
    pub fn is_source(&self) -> bool {
        self.is_source
    }

    fn is_empty(&self) -> bool {
        self.mac == Mac::default()
    }
}

/// Numbered rows that map destination MAC addresses to LIDs. If two rows have the same address, the
/// first is used.
#[derive(Clone, Debug, Default)]
pub struct MacTable {
    rows: Vec<MacEntry>,
    lids: FxHashMap<u64, ExtendedLid>,
}

impl MacTable {
    /// How many rows there are.
    pub const ROWS: usize = 2048;

    /// An empty table.
    pub fn new() -> Self {
        Self::default()
    }

    /// Replaces the rows from `first` on with `entries`.
    ///
    /// # Errors
    ///
    /// Fails with [`InvalidInput`](crate::ErrorKind::InvalidInput), and changes nothing, if the
    /// entries would go past the last row.
    pub fn set(&mut self, first: usize, entries: &[MacEntry]) -> Result<()> {
        let end = first.saturating_add(entries.len());
        if end > Self::ROWS {
            return Err(Error::invalid(format!("a MAC table has {} rows, not {end}", Self::ROWS)));
        }
        self.rows.resize(end.max(self.rows.len()), MacEntry::default());
        self.rows[first..end].copy_from_slice(entries);
        let steering = self.rows.iter().rev();
        let steering =
            steering.filter(|row| !row.is_empty() && !row.is_source && row.dlid.get() != 0);
        self.lids = steering.map(|row| (key(row.mac), row.dlid)).collect();
        Ok(())
    }

    /// The row at `index`, unless it is empty.
    pub fn get(&self, index: usize) -> Option<MacEntry> {
        self.rows.get(index).copied().filter(|row| !row.is_empty())
    }

    #[inline]
    pub(super) fn lookup(&self, destination: Mac) -> Option<ExtendedLid> {
        self.lids.get(&key(destination)).copied()
    }
}

#[inline]
fn key(mac: Mac) -> u64 {
    let [a, b, c, d, e, f] = mac.octets();
    u64::from_le_bytes([a, b, c, d, e, f, 0, 0])
}
