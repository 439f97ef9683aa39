//! Who uses which bytes of one memory: any number of readers, or one writer.

use std::collections::BTreeMap;
use std::ops::Range;

use crate::error::{Error, ErrorKind, Result};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Purpose {
    Source,
    Destination,
}

pub(super) struct Claim {
    purpose: Purpose,
    /// The ranges are sorted, do not touch each other, and none is empty.
    ranges: Vec<Range<usize>>,
}

impl Claim {
    /// Refuses a destination that overlaps itself, since its parts may be written at once.
    pub fn new(purpose: Purpose, mut ranges: Vec<Range<usize>>) -> Result<Self> {
        ranges.retain(|range| !range.is_empty());
        ranges.sort_unstable_by_key(|range| range.start);
        if purpose == Purpose::Destination
            && let Some([_, second]) = ranges.array_windows().find(|[a, b]| a.end > b.start)
        {
            let offset = second.start;
            return Err(Error::invalid(format!("two pages are read into local offset {offset}")));
        }
        ranges.dedup_by(|next, kept| {
            let touches = next.start <= kept.end;
            if touches {
                kept.end = kept.end.max(next.end);
            }
            touches
        });
        Ok(Self { purpose, ranges })
    }

    /// Returns an offset that both claim, unless both only read.
    fn conflict(&self, other: &Self) -> Option<usize> {
        if (self.purpose, other.purpose) == (Purpose::Source, Purpose::Source) {
            return None;
        } else if self.ranges.len() > other.ranges.len() {
            return other.conflict(self);
        }
        self.ranges.iter().find_map(|range| {
            let next = other.ranges.partition_point(|theirs| theirs.end <= range.start);
            let theirs = other.ranges.get(next).filter(|theirs| theirs.start < range.end)?;
            Some(theirs.start.max(range.start))
        })
    }
}

#[derive(Default)]
pub(super) struct Claims {
    held: BTreeMap<u64, Claim>,
    next_id: u64,
}

impl Claims {
    /// Returns the claim's id, which is never used again.
    pub fn add(&mut self, claim: Claim) -> Result<u64> {
        if let Some(offset) = self.held.values().find_map(|held| held.conflict(&claim)) {
            let message = format!(
                "the memory at offset {offset} is in use by a transfer or a borrow; await that \
                 transfer, or `settled` if it was cancelled"
            );
            return Err(Error::new(ErrorKind::WouldBlock, message));
        }
        self.next_id += 1;
        self.held.insert(self.next_id, claim);
        Ok(self.next_id)
    }

    pub fn remove(&mut self, id: u64) {
        self.held.remove(&id);
    }

    pub fn is_empty(&self) -> bool {
        self.held.is_empty()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn claims_agree_with_a_count_for_each_byte() {
        for seed in 0..2000 {
            let mut random = fastrand::Rng::with_seed(seed);
            let (mut claims, mut read, mut written) = (Claims::default(), [0; 72], [0; 72]);
            for _ in 0..6 {
                let writes = random.bool();
                let ranges: Vec<_> = (0..random.u8(..4))
                    .map(|_| (random.usize(..64), random.usize(..8)))
                    .map(|(start, len)| start..start + len)
                    .collect();
                let (mut new_read, mut new_written) = (read, written);
                for byte in ranges.iter().cloned().flatten() {
                    (if writes { &mut new_written } else { &mut new_read })[byte] += 1;
                }
                let allowed = (0..72).all(|byte| {
                    new_written[byte] == 0 || (new_written[byte], new_read[byte]) == (1, 0)
                });
                let purpose = if writes { Purpose::Destination } else { Purpose::Source };
                let added = Claim::new(purpose, ranges).and_then(|claim| claims.add(claim));
                assert_eq!(added.is_ok(), allowed, "seed {seed}");
                if allowed {
                    (read, written) = (new_read, new_written);
                }
            }
        }
    }
}
