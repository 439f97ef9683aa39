//! Which page of a node's arena holds which value.

use std::collections::VecDeque;
use std::ops::Range;
use std::sync::{Arc, Mutex, PoisonError};

use crate::protocol::PAGE;

/// A page that is in use. It is not evicted while a request holds it.
pub struct Slot {
    pub offset: usize,
    /// Each page's count has one reference in the index, and one for each of its holders.
    holders: Arc<()>,
}

impl Slot {
    pub fn range(&self, len: usize) -> Range<usize> {
        self.offset..self.offset + len
    }

    fn share(&self) -> Self {
        Self { offset: self.offset, holders: self.holders.clone() }
    }
}

/// Every page, with the key and the length of its value, starting with the one used longest ago.
/// A real cache would add a hash table to this list.
pub struct Index(Mutex<VecDeque<Entry>>);

struct Entry {
    slot: Slot,
    value: Option<(String, usize)>,
}

impl Index {
    pub fn new(pages: usize) -> Self {
        let entry = |page| Entry {
            slot: Slot { offset: page * PAGE, holders: Arc::default() },
            value: None,
        };
        Self(Mutex::new((0..pages).map(entry).collect()))
    }

    /// Takes the page used longest ago that no request holds, and evicts its value.
    pub fn reserve(&self) -> Option<Slot> {
        self.touch(
            |entry| Arc::strong_count(&entry.slot.holders) == 1,
            |entry| {
                entry.value = None;
                entry.slot.share()
            },
        )
    }

    /// Makes `slot` the one place of `key`.
    pub fn publish(&self, key: &str, slot: &Slot, len: usize) {
        for entry in self.0.lock().unwrap_or_else(PoisonError::into_inner).iter_mut() {
            entry.value.take_if(|value| value.0 == key);
            if entry.slot.offset == slot.offset {
                entry.value = Some((key.to_owned(), len));
            }
        }
    }

    /// The page of `key`, and the length of its value.
    pub fn find(&self, key: &str) -> Option<(Slot, usize)> {
        let has_key = |entry: &Entry| entry.value.as_ref().is_some_and(|value| value.0 == key);
        self.touch(has_key, |entry| Some((entry.slot.share(), entry.value.as_ref()?.1)))?
    }

    /// Uses the first entry that `is_wanted`, and makes it the latest.
    fn touch<T>(
        &self,
        is_wanted: impl Fn(&Entry) -> bool,
        use_it: impl FnOnce(&mut Entry) -> T,
    ) -> Option<T> {
        let mut entries = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        let position = entries.iter().position(is_wanted)?;
        let mut entry = entries.remove(position)?;
        let used = use_it(&mut entry);
        entries.push_back(entry);
        Some(used)
    }
}
