//! The memory regions that peers may access, by remote key.

use std::collections::hash_map::Entry;
use std::sync::{Arc, PoisonError, RwLock, RwLockReadGuard};

use rustc_hash::FxHashMap;

use crate::buffer::{Access, Span};
use crate::wire::roce::Reth;

pub(crate) struct Region {
    pub access: Access,
    pub memory: Span,
}

/// Memory as a peer's request names it. Nothing about it has been checked.
#[derive(Clone, Copy, Default)]
pub(super) struct RemoteRange {
    pub key: u32,
    pub address: u64,
    pub len: u32,
}

impl RemoteRange {
    /// Removes the first `len` bytes, which the range must have, and returns them.
    pub fn split_off_front(&mut self, len: u32) -> Self {
        let front = Self { len, ..*self };
        (self.address, self.len) = (self.address.wrapping_add(len.into()), self.len - len);
        front
    }

    /// How many packets carry the range. An empty one still takes a packet.
    pub fn packets(&self, mtu: usize) -> u32 {
        self.len.div_ceil(mtu as u32).max(1)
    }
}

impl From<Reth> for RemoteRange {
    fn from(reth: Reth) -> Self {
        Self { key: reth.key.get(), address: reth.address.get(), len: reth.len.get() }
    }
}

/// One protection domain's regions, or one queue pair's memory windows. Local buffers are not here,
/// since requests own theirs.
#[derive(Default)]
pub(crate) struct KeyTable {
    regions: RwLock<FxHashMap<u32, Arc<Region>>>,
    /// In a queue pair's table, the table of its domain, whose keys work too.
    domain: Option<Arc<Self>>,
}

impl KeyTable {
    pub fn for_queue_pair(domain: &Arc<Self>) -> Arc<Self> {
        Arc::new(Self { regions: RwLock::default(), domain: Some(domain.clone()) })
    }

    fn read(&self) -> RwLockReadGuard<'_, FxHashMap<u32, Arc<Region>>> {
        self.regions.read().unwrap_or_else(PoisonError::into_inner)
    }

    /// Returns false if the key is in use.
    pub fn insert(&self, key: u32, region: &Arc<Region>) -> bool {
        if self.domain.as_ref().is_some_and(|domain| domain.read().contains_key(&key)) {
            return false;
        }
        match self.regions.write().unwrap_or_else(PoisonError::into_inner).entry(key) {
            Entry::Vacant(entry) => _ = entry.insert(region.clone()),
            Entry::Occupied(_) => return false,
        }
        true
    }

    /// Once this returns, no engine is accessing the region, and none will.
    pub fn remove(&self, key: u32) {
        self.regions.write().unwrap_or_else(PoisonError::into_inner).remove(&key);
    }

    /// Runs `copy` on the range if its key grants `access` to all of it. An empty range needs no
    /// key (IBTA volume 1, C9-88).
    pub(super) fn with_range(
        &self,
        range: RemoteRange,
        access: Access,
        copy: impl FnOnce(Span),
    ) -> Option<()> {
        if range.len == 0 {
            copy(Span::EMPTY);
            return Some(());
        }
        // The table stays locked during the copy, so that `remove` waits for it.
        let of_domain = self.domain.as_deref().map(Self::read);
        let regions =
            of_domain.filter(|it| it.contains_key(&range.key)).unwrap_or_else(|| self.read());
        let region = regions.get(&range.key).filter(|region| region.access.contains(access))?;
        let (memory, _copying) = (region.memory, region.memory.lock_for_copy());
        let offset = usize::try_from(range.address.checked_sub(memory.address())?).ok()?;
        memory.get(offset, range.len as usize).map(copy)
    }

    /// Carries out an atomic operation on a word in this host's byte order, if its key allows that,
    /// and returns what the word held.
    pub(super) fn update_word(
        &self,
        key: u32,
        address: u64,
        update: impl FnOnce(u64) -> u64,
    ) -> Option<u64> {
        let mut original = [0; 8];
        self.with_range(RemoteRange { key, address, len: 8 }, Access::ATOMIC, |word| {
            word.read_volatile(&mut original);
            word.write(&update(u64::from_ne_bytes(original)).to_ne_bytes());
        })?;
        Some(u64::from_ne_bytes(original))
    }

    /// Exposes memory in a test, under a key that is neither 0 nor next to another.
    #[cfg(any(test, fuzzing))]
    pub(super) fn expose(&self, memory: Span, access: Access) -> u32 {
        let key = 4 * (1 + self.read().len() as u32);
        assert!(self.insert(key, &Arc::new(Region { access, memory })));
        key
    }
}
