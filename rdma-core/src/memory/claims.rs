//! Who uses which bytes of one memory: any number of readers, or one writer.
//!
//! The cost of a claim depends on the logarithm of the number of others, and on how many of their
//! ends lie within it.

use std::collections::BTreeMap;
use std::ops::Range;

/// What a claim does to its bytes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Purpose {
    Source,
    Destination,
}

impl Purpose {
    /// What one claim adds to the [`Usage`] of its bytes.
    fn weight(self) -> isize {
        if self == Self::Source { 1 } else { -1 }
    }
}

/// Why a claim was refused, with an offset at which that is so.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Conflict {
    /// A destination overlaps itself, so its parts could be written at once.
    Overlap(usize),
    Readers(usize),
    Writer(usize),
}

impl Conflict {
    pub fn offset(self) -> usize {
        let (Self::Overlap(offset) | Self::Readers(offset) | Self::Writer(offset)) = self;
        offset
    }
}

pub(super) struct Claim {
    purpose: Purpose,
    /// The ranges are sorted, do not touch each other, and none is empty.
    ranges: Vec<Range<usize>>,
    /// Parts of them that have been given back early.
    released: Vec<Range<usize>>,
}

impl Claim {
    pub fn new(purpose: Purpose, mut ranges: Vec<Range<usize>>) -> Result<Self, Conflict> {
        ranges.retain(|range| !range.is_empty());
        ranges.sort_unstable_by_key(|range| range.start);
        if purpose == Purpose::Destination
            && let Some([_, second]) = ranges.array_windows().find(|[a, b]| a.end > b.start)
        {
            return Err(Conflict::Overlap(second.start));
        }
        ranges.dedup_by(|next, kept| {
            let touches = next.start <= kept.end;
            if touches {
                kept.end = kept.end.max(next.end);
            }
            touches
        });
        Ok(Self { purpose, ranges, released: Vec::new() })
    }
}

/// For each byte, the number of its readers, or -1 if it has a writer. An entry gives that from its
/// offset up to the next entry's, and always differs from the one before it.
#[derive(Default)]
struct Usage(BTreeMap<usize, isize>);

impl Usage {
    fn at(&self, offset: usize) -> isize {
        self.0.range(..=offset).next_back().map_or(0, |(_, &users)| users)
    }

    fn conflict(&self, range: &Range<usize>, purpose: Purpose) -> Option<Conflict> {
        let within = self.0.range(range.clone()).map(|(&offset, &users)| (offset, users));
        let mut steps = std::iter::once((range.start, self.at(range.start))).chain(within);
        steps.find_map(|(offset, users)| match users {
            ..=-1 => Some(Conflict::Writer(offset)),
            1.. if purpose == Purpose::Destination => Some(Conflict::Readers(offset)),
            _ => None,
        })
    }

    fn add(&mut self, range: &Range<usize>, amount: isize) {
        let before = range.start.checked_sub(1).map_or(0, |offset| self.at(offset));
        let (first, after) = (self.at(range.start) + amount, self.at(range.end));
        let mut last = first;
        for (_, users) in self.0.range_mut(range.start + 1..range.end) {
            *users += amount;
            last = *users;
        }
        for (offset, from, to) in [(range.start, before, first), (range.end, last, after)] {
            _ = if from == to { self.0.remove(&offset) } else { self.0.insert(offset, to) };
        }
    }
}

#[derive(Default)]
pub(super) struct Claims {
    usage: Usage,
    held: BTreeMap<u64, Claim>,
    next_id: u64,
}

impl Claims {
    /// Returns the claim's id, which is never used again. A refusal changes nothing.
    pub fn add(&mut self, claim: Claim) -> Result<u64, Conflict> {
        let Claim { purpose, ranges, .. } = &claim;
        if let Some(conflict) = ranges.iter().find_map(|it| self.usage.conflict(it, *purpose)) {
            return Err(conflict);
        }
        ranges.iter().for_each(|range| self.usage.add(range, purpose.weight()));
        self.next_id += 1;
        self.held.insert(self.next_id, claim);
        Ok(self.next_id)
    }

    /// Gives back a part of a destination, which the claim must still have.
    pub fn release(&mut self, id: u64, range: Range<usize>) {
        if let Some(claim) = self.held.get_mut(&id).filter(|_| !range.is_empty()) {
            self.usage.add(&range, -claim.purpose.weight());
            claim.released.push(range);
        }
    }

    pub fn remove(&mut self, id: u64) {
        let Some(Claim { purpose, ranges, released }) = self.held.remove(&id) else { return };
        let bytes = |ranges: &[Range<usize>]| ranges.iter().map(Range::len).sum::<usize>();
        if bytes(&released) < bytes(&ranges) {
            // Adding the released parts again leaves just the rest to take off, whoever has them.
            released.iter().for_each(|range| self.usage.add(range, purpose.weight()));
            ranges.iter().for_each(|range| self.usage.add(range, -purpose.weight()));
        }
    }

    pub fn is_empty(&self) -> bool {
        self.held.is_empty()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn claims_agree_with_a_list_of_each_ones_bytes() {
        for seed in 0..2000 {
            let (mut random, mut claims) = (fastrand::Rng::with_seed(seed), Claims::default());
            let mut model: Vec<(u64, Purpose, Vec<usize>)> = Vec::new();
            for _ in 0..20 {
                let chosen = random.usize(..model.len().max(1));
                match (random.u8(..4), model.get_mut(chosen)) {
                    (0, Some(_)) => claims.remove(model.swap_remove(chosen).0),
                    (1, Some((id, Purpose::Destination, bytes))) if !bytes.is_empty() => {
                        let byte = bytes.swap_remove(random.usize(..bytes.len()));
                        claims.release(*id, byte..byte + 1);
                    }
                    _ => {
                        let purpose =
                            if random.bool() { Purpose::Source } else { Purpose::Destination };
                        let ranges: Vec<_> = (0..random.u8(..4))
                            .map(|_| (random.usize(..64), random.usize(..8)))
                            .map(|(start, len)| start..start + len)
                            .collect();
                        let bytes: Vec<_> = ranges.iter().cloned().flatten().collect();
                        let is_free = |(at, byte): (usize, &usize)| {
                            let is_written = purpose == Purpose::Destination;
                            let clashes = |(_, theirs, held): &(_, _, Vec<_>)| {
                                held.contains(byte) && (is_written || *theirs != purpose)
                            };
                            !(model.iter().any(clashes) || is_written && bytes[..at].contains(byte))
                        };
                        let is_allowed = bytes.iter().enumerate().all(is_free);
                        let added = Claim::new(purpose, ranges).and_then(|claim| claims.add(claim));
                        assert_eq!(added.is_ok(), is_allowed, "seed {seed}");
                        model.extend(added.map(|id| (id, purpose, bytes)));
                    }
                }
            }
            model.iter().for_each(|claim| claims.remove(claim.0));
            assert!(claims.is_empty() && claims.usage.0.is_empty(), "seed {seed}");
        }
    }
}
