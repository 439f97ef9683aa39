//! Cuts a transfer into requests and batches, and keeps track of which are done. No I/O.

use std::collections::BTreeMap;
use std::ops::Range;

/// The longest request: long enough to be efficient, and short enough to stripe evenly.
pub(super) const PIECE: usize = 1 << 20;
/// A batch takes no further request once it is this long.
const BATCH_LEN: usize = 1 << 20;

/// A run of bytes, of any length, and where it lies at each end of a [`Transfer`](crate::Transfer).
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Page {
    local: usize,
    remote: u64,
    len: usize,
}

impl Page {
    /// `len` bytes, at offset `local` in the memory and at offset `remote` in the remote region.
    pub const fn new(local: usize, remote: u64, len: usize) -> Self {
        Self { local, remote, len }
    }

    /// The offset in the local memory.
    pub const fn local(&self) -> usize {
        self.local
    }

    /// The offset in the remote region.
    pub const fn remote(&self) -> u64 {
        self.remote
    }

    /// The length in bytes.
    pub const fn len(&self) -> usize {
        self.len
    }

    /// Whether the length is zero.
    pub const fn is_empty(&self) -> bool {
        self.len == 0
    }

    fn part(&self, Range { start, end }: Range<usize>) -> Self {
        Self::new(self.local + start, self.remote + start as u64, end - start)
    }
}

/// How far a transfer got: its pages, in their order, cut where only a part is done.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Progress {
    done: Vec<Page>,
    remaining: Vec<Page>,
}

impl Progress {
    /// What is known to have arrived.
    pub fn done(&self) -> &[Page] {
        &self.done
    }

    /// What may or may not have arrived. Transferring these pages finishes the job.
    pub fn remaining(&self) -> &[Page] {
        &self.remaining
    }
}

/// A place in the list of pages. The offset is less than the page's length, or zero.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Cursor {
    page: usize,
    offset: usize,
}

pub(super) struct Plan {
    pages: Vec<Page>,
    piece: usize,
    /// Everything before this has been in a batch.
    next: Cursor,
    /// The start and end of what has been in a batch and is not known to be done.
    open: BTreeMap<Cursor, Cursor>,
}

impl Plan {
    /// Nothing is cut until [`next_batch`](Self::next_batch), before which the caller checks that
    /// no page's end overflows.
    pub fn new(pages: Vec<Page>, piece: usize) -> Self {
        Self { pages, piece, next: Cursor::default(), open: BTreeMap::new() }
    }

    pub fn pages(&self) -> &[Page] {
        &self.pages
    }

    /// Gives `each` up to `limit` pieces, and returns the name of that batch if there were any.
    pub fn next_batch(&mut self, limit: usize, mut each: impl FnMut(Page)) -> Option<Cursor> {
        let (start, mut count, mut len) = (self.next, 0, 0);
        while count < limit
            && len < BATCH_LEN
            && let Some((piece, next)) = self.piece_at(self.next)
        {
            each(piece);
            (self.next, count, len) = (next, count + 1, len + piece.len);
        }
        (count > 0).then(|| {
            self.open.insert(start, self.next);
            start
        })
    }

    fn piece_at(&self, Cursor { page: index, offset }: Cursor) -> Option<(Page, Cursor)> {
        let page = self.pages.get(index)?;
        let end = offset + self.piece.min(page.len - offset);
        let next = if end < page.len { (index, end) } else { (index + 1, 0) };
        Some((page.part(offset..end), Cursor { page: next.0, offset: next.1 }))
    }

    pub fn complete(&mut self, batch: Cursor) {
        self.open.remove(&batch);
    }

    /// Only the batch's first `count` pieces are done.
    pub fn complete_partly(&mut self, batch: Cursor, count: usize) {
        let Some(end) = self.open.remove(&batch) else { return };
        let skip = |cursor, _| self.piece_at(cursor).map_or(cursor, |(_, next)| next).min(end);
        self.open.insert((0..count).fold(batch, skip), end);
    }

    pub fn progress(&self) -> Progress {
        let unposted = (self.next, Cursor { page: self.pages.len(), offset: 0 });
        let (mut progress, mut reached) = (Progress::default(), Cursor::default());
        for (start, end) in self.open.iter().map(|(&start, &end)| (start, end)).chain([unposted]) {
            progress.done.extend(self.between(reached, start));
            progress.remaining.extend(self.between(start, end));
            reached = end;
        }
        progress
    }

    fn between(&self, start: Cursor, end: Cursor) -> impl Iterator<Item = Page> {
        let past = if start < end { end.page + usize::from(end.offset > 0) } else { start.page };
        (start.page..past).map(move |index| {
            let page = &self.pages[index];
            let from = if index == start.page { start.offset } else { 0 };
            page.part(from..if index == end.page { end.offset } else { page.len })
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn bytes(pages: &[Page]) -> Vec<(usize, u64)> {
        let each = |page: &Page| (page.local..).zip(page.remote..).take(page.len);
        pages.iter().flat_map(each).collect()
    }

    #[test]
    fn progress_is_exactly_the_pieces_that_completed() {
        for seed in 0..2000 {
            let mut random = fastrand::Rng::with_seed(seed);
            let pages: Vec<_> = (0..random.usize(..8))
                .map(|index| Page::new(index * 100, random.u64(..1000), random.usize(..20)))
                .collect();
            let (mut plan, mut done) = (Plan::new(pages.clone(), random.usize(1..9)), Vec::new());
            for _ in 0..random.u8(..30) {
                let (mut pieces, limit) = (Vec::new(), random.usize(1..5));
                let Some(batch) = plan.next_batch(limit, |piece| pieces.push(piece)) else { break };
                assert!(pieces.len() <= limit && pieces.iter().all(|p| p.len <= plan.piece));
                match random.u8(..3) {
                    0 => plan.complete(batch),
                    1 => {
                        pieces.truncate(random.usize(..pieces.len()));
                        plan.complete_partly(batch, pieces.len());
                    }
                    _ => pieces.clear(),
                }
                done.extend(bytes(&pieces));
            }
            let mut remaining = bytes(&pages);
            remaining.retain(|byte| !done.contains(byte));
            let progress = plan.progress();
            assert_eq!(bytes(progress.done()), done, "seed {seed}");
            assert_eq!(bytes(progress.remaining()), remaining, "seed {seed}");
        }
    }

    #[test]
    fn a_page_past_four_gibibytes_is_cut_into_bounded_batches() {
        let (mut plan, mut end) = (Plan::new(vec![Page::new(0, 7, 5 << 30)], PIECE), 0);
        let mut follow = |piece: Page| {
            assert_eq!(piece, Page::new(end, end as u64 + 7, PIECE));
            end += PIECE;
        };
        assert_eq!(std::iter::from_fn(|| plan.next_batch(16, &mut follow)).count(), 5 << 10);
    }
}
