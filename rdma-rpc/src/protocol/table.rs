//! Which call ids are in use. Both ends keep this table, and each checks the other by it.
//!
//! An id is in use until its call has been answered and each of its remote bodies has been
//! released. Ids are below `max_calls`, so that one limit bounds all that a peer can leave open,
//! and no late frame can be taken for a newer call's.

use rdma_async::Result;

use super::{CallId, Side, violation};

pub(crate) struct CallTable<T> {
    /// Indexed by id. It grows to the highest id that has been used.
    entries: Vec<Entry<T>>,
    /// One bit for each id that is in use, to find a vacant one quickly.
    in_use: Vec<u64>,
    len: usize,
    max_calls: usize,
}

struct Entry<T> {
    /// What this end keeps for the call until it is answered.
    unanswered: Option<T>,
    /// Whether each [`Side`] has offered a remote body that has not been released.
    is_offered: [bool; 2],
}

impl<T> Entry<T> {
    const VACANT: Self = Self { unanswered: None, is_offered: [false; 2] };

    fn is_vacant(&self) -> bool {
        self.unanswered.is_none() && self.is_offered == [false; 2]
    }
}

impl<T> CallTable<T> {
    pub fn new(max_calls: usize) -> Self {
        Self { entries: Vec::new(), in_use: Vec::new(), len: 0, max_calls }
    }

    /// How many ids are in use.
    pub fn len(&self) -> usize {
        self.len
    }

    /// The lowest id that is not in use. Fewer than `max_calls` must be.
    pub fn vacant_id(&self) -> CallId {
        let full = self.in_use.iter().take_while(|&&word| word == u64::MAX).count();
        (full * 64 + self.in_use.get(full).map_or(0, |word| word.trailing_ones() as usize))
            as CallId
    }

    /// Records a call. `make` runs only if the id is valid.
    pub fn open(&mut self, id: CallId, is_remote: bool, make: impl FnOnce() -> T) -> Result<()> {
        let index = usize::from(id);
        if index >= self.max_calls {
            let limit = self.max_calls;
            return Err(violation(format_args!("used id {id}, past the agreed {limit} calls")));
        } else if index >= self.entries.len() {
            self.entries.resize_with(index + 1, || Entry::VACANT);
            self.in_use.resize(index / 64 + 1, 0);
        } else if !self.entries[index].is_vacant() {
            return Err(violation(format_args!("used id {id} for two calls at once")));
        }
        self.entries[index] = Entry { unanswered: Some(make()), is_offered: [is_remote, false] };
        self.in_use[index / 64] |= 1 << (index % 64);
        self.len += 1;
        Ok(())
    }

    /// What is kept for the call, if it has not been answered.
    pub fn unanswered(&self, id: CallId) -> Option<&T> {
        self.entries.get(usize::from(id))?.unanswered.as_ref()
    }

    /// Records a call's reply or status.
    pub fn answer(&mut self, id: CallId, is_remote: bool) -> Result<T> {
        let entry = self.entries.get_mut(usize::from(id));
        let Some((call, entry)) = entry.and_then(|it| Some((it.unanswered.take()?, it))) else {
            return Err(violation(format_args!("answered call {id}, which is not waiting")));
        };
        entry.is_offered[Side::Server as usize] = is_remote;
        self.free_if_vacant(id);
        Ok(call)
    }

    /// Records that the remote body that `owner` offered has been released.
    pub fn release(&mut self, id: CallId, owner: Side) -> Result<()> {
        let entry = self.entries.get_mut(usize::from(id));
        if !entry.is_some_and(|entry| std::mem::take(&mut entry.is_offered[owner as usize])) {
            return Err(violation(format_args!("released a body that call {id} does not have")));
        }
        self.free_if_vacant(id);
        Ok(())
    }

    /// Whether any body of `owner` has yet to be released.
    pub fn has_offers(&self, owner: Side) -> bool {
        self.entries.iter().any(|entry| entry.is_offered[owner as usize])
    }

    /// Empties the table, and returns what was kept for the calls that have not been answered.
    pub fn take_unanswered(&mut self) -> impl Iterator<Item = T> + use<T> {
        let old = std::mem::replace(self, Self::new(self.max_calls));
        old.entries.into_iter().filter_map(|entry| entry.unanswered)
    }

    fn free_if_vacant(&mut self, id: CallId) {
        let index = usize::from(id);
        if self.entries[index].is_vacant() {
            self.in_use[index / 64] &= !(1 << (index % 64));
            self.len -= 1;
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_id_is_in_use_until_both_of_its_bodies_are_released() {
        let mut table = CallTable::new(2);
        table.open(0, true, || 'a').unwrap();
        assert!(table.release(0, Side::Server).is_err());
        assert_eq!(table.answer(0, true).unwrap(), 'a');
        for owner in [Side::Server, Side::Client] {
            assert!(table.open(0, false, || 'b').is_err() && table.answer(0, false).is_err());
            assert_eq!((table.vacant_id(), table.len()), (1, 1));
            table.release(0, owner).unwrap();
        }
        assert_eq!((table.vacant_id(), table.len()), (0, 0));
        assert!(table.open(2, false, || 'c').is_err());
    }

    #[test]
    fn every_id_can_be_used() {
        let mut table = CallTable::new(1 << 16);
        (0..=CallId::MAX).for_each(|id| table.open(id, false, || ()).unwrap());
        for id in [CallId::MAX, 64, 63, 0] {
            table.answer(id, false).unwrap();
            assert_eq!(table.vacant_id(), id);
        }
    }
}
