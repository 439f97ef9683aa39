//! Which LID each known MAC address is behind.

use rustc_hash::FxHashMap;

use super::ExtendedLid;
use crate::{Error, Mac, Result};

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
    /// Sends the frames for `mac`, which may be a group's, to `dlid`.
    pub fn new(mac: Mac, dlid: ExtendedLid) -> Self {
        Self { mac, mask: Mac::BROADCAST, dlid, is_source: false }
    }

    /// A manager's mask, which is stored and never applied.
    pub fn with_mask(self, mask: Mac) -> Self {
        Self { mask, ..self }
    }

    /// Marks a manager's entry for a source address, which steers nothing.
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

    /// Where its frames go. With zero, the entry steers nothing.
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

/// Numbered rows that steer frames by their destination. Of two for one address, the first counts.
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

    /// Replaces the rows from `first` on. A range past the last row changes nothing.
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
