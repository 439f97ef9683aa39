//! A protection domain's remote keys.

use std::collections::hash_map::Entry;
use std::sync::{Arc, Mutex, PoisonError, RwLock};

use rustc_hash::FxHashMap;

use crate::buffer::{Access, Location, Medium, Span};
use crate::error::{Error, ErrorKind, Result};
use crate::host;
use crate::sync::lock;

struct Region {
    access: Access,
    /// Held for each copy, by the engines and by the memory's owner.
    memory: Mutex<Span>,
}

/// Only exposed memory is here. Local buffers need no key: requests own them.
#[derive(Default)]
pub(crate) struct KeyTable(RwLock<FxHashMap<u32, Arc<Region>>>);

impl KeyTable {
    /// Runs `copy` on the range if `key` grants `access` to all of it. An empty range needs no
    /// key (IBTA volume 1, C9-88).
    pub(crate) fn with_range(
        &self,
        (key, address, len): (u32, u64, u32),
        access: Access,
        copy: impl FnOnce(Span),
    ) -> Option<()> {
        if len == 0 {
            copy(Span::EMPTY);
            return Some(());
        }
        // Held throughout, so that deregistering waits for the copy.
        let regions = self.0.read().unwrap_or_else(PoisonError::into_inner);
        let region = regions.get(&key).filter(|region| region.access.contains(access))?;
        let memory = lock(&region.memory);
        let offset = usize::try_from(address.checked_sub(memory.address())?).ok()?;
        memory.get(offset, len as usize).map(copy)
    }
}

pub(crate) struct Registration(Option<(u32, Arc<Region>, Arc<KeyTable>)>);

impl Registration {
    pub fn of(keys: &Arc<KeyTable>, memory: Location, access: Access) -> Result<Self> {
        if memory.medium != Medium::Host {
            let message = "the embedded provider cannot reach a device's memory; use an adapter, \
                           or copy through the host's memory";
            return Err(Error::new(ErrorKind::Unsupported, message));
        }
        Self::new(keys, memory.span, access)
    }

    pub fn new(keys: &Arc<KeyTable>, memory: Span, access: Access) -> Result<Self> {
        if !access.admits_peers() {
            return Ok(Self(None));
        }
        let region = Arc::new(Region { access, memory: Mutex::new(memory) });
        loop {
            let key = host::random()? as u32;
            let mut regions = keys.0.write().unwrap_or_else(PoisonError::into_inner);
            if let Entry::Vacant(vacancy) = regions.entry(key) {
                vacancy.insert(region.clone());
                return Ok(Self(Some((key, region, keys.clone()))));
            }
        }
    }

    pub fn local_key(&self) -> u32 {
        0
    }

    pub fn remote_key(&self) -> u32 {
        self.0.as_ref().map_or(0, |(key, ..)| *key)
    }

    pub fn exclusively(&self, access: impl FnOnce()) {
        let _memory = self.0.as_ref().map(|(_, region, _)| lock(&region.memory));
        access();
    }

    pub fn deregister(self) -> Result<()> {
        if let Some((key, _, keys)) = self.0 {
            keys.0.write().unwrap_or_else(PoisonError::into_inner).remove(&key);
        }
        Ok(())
    }
}
