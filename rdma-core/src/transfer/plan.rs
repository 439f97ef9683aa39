//! Cuts a transfer into requests and batches, and keeps track of which are done. No I/O.

use std::collections::BTreeMap;
use std::ops::Range;

/// The longest request: long enough to be efficient, and short enough to stripe evenly.
pub(super) const PIECE: usize = 1 << 20;

/// A run of bytes, of any length, and where it lies at each end of a [`Transfer`](crate::Transfer).
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Page {
    local: usize,
    remote: u64,
    len: usize,
    region: usize,
}

impl Page {
    /// `len` bytes, at offset `local` in the memory and at offset `remote` in the remote region.
    pub const fn new(local: usize, remote: u64, len: usize) -> Self {
        Self { local, remote, len, region: 0 }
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

    /// Which of the transfers that [`and`](crate::Transfer::and) joined the page is from, counted
    /// from 0.
    pub const fn region(&self) -> usize {
        self.region
    }

    pub(super) fn in_region(&self, region: usize) -> Self {
        Self { region, ..*self }
    }

    /// The page's end must have been checked not to overflow.
    pub(super) fn local_range(&self) -> Range<usize> {
        self.local..self.local + self.len
    }

    fn part(&self, Range { start, end }: Range<usize>) -> Self {
        Self::new(self.local + start, self.remote + start as u64, end - start)
            .in_region(self.region)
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
    /// The starts of the open parts that are to be given out again.
    retries: Vec<Cursor>,
}

impl Plan {
    /// Nothing is cut until [`next_batch`](Self::next_batch), before which the caller checks that
    /// no page's end overflows.
    pub fn new(pages: Vec<Page>, piece: usize) -> Self {
        Self { pages, piece, next: Cursor::default(), open: BTreeMap::new(), retries: Vec::new() }
    }

    pub fn pages(&self) -> &[Page] {
        &self.pages
    }

    /// Gives `each` up to `limit` pieces, and no more once they have `max_len` bytes. Returns the
    /// name of that batch if there were any.
    pub fn next_batch(
        &mut self,
        limit: usize,
        max_len: usize,
        mut each: impl FnMut(Page),
    ) -> Option<Cursor> {
        let retry = self.retries.pop();
        let (start, end) = (retry.unwrap_or(self.next), retry.map(|it| self.open[&it]));
        let (mut reached, mut count, mut len) = (start, 0, 0);
        while count < limit
            && len < max_len
            && Some(reached) != end
            && let Some((piece, next)) = self.piece_at(reached)
        {
            each(piece);
            (reached, count, len) = (next, count + 1, len + piece.len);
        }
        match end {
            None => self.next = reached,
            Some(end) if reached < end => {
                self.open.insert(reached, end);
                self.retries.push(reached);
            }
            Some(_) => {}
        }
        (count > 0).then(|| {
            self.open.insert(start, reached);
            start
        })
    }

    /// Makes the pieces of a batch that has failed come out of `next_batch` again.
    pub fn retry(&mut self, batch: Cursor) {
        self.retries.push(batch);
    }

    fn piece_at(&self, Cursor { page: index, offset }: Cursor) -> Option<(Page, Cursor)> {
        let page = self.pages.get(index)?;
        let end = offset + self.piece.min(page.len - offset);
        let next = if end < page.len { (index, end) } else { (index + 1, 0) };
        Some((page.part(offset..end), Cursor { page: next.0, offset: next.1 }))
    }

    /// Marks a batch as done, or only its first `pieces` if that is given. Returns that part.
    pub fn complete(&mut self, batch: Cursor, pieces: Option<usize>) -> Option<Range<Cursor>> {
        let end = self.open.remove(&batch)?;
        let skip = |cursor, _| self.piece_at(cursor).map_or(cursor, |(_, next)| next).min(end);
        let reached = pieces.map_or(end, |pieces| (0..pieces).fold(batch, skip));
        if reached < end {
            self.open.insert(reached, end);
        }
        Some(batch..reached)
    }

    /// The indices of the pages whose last outstanding part was in `done`.
    pub fn pages_finished_by(&self, done: Range<Cursor>) -> impl Iterator<Item = usize> {
        pages_in(&done).filter(|&page| {
            let (start, end) = (Cursor { page, offset: 0 }, Cursor { page: page + 1, offset: 0 });
            end <= self.next
                && self.open.range(..end).next_back().is_none_or(|open| *open.1 <= start)
        })
    }

    pub fn done_and_remaining(&self) -> (Vec<Page>, Vec<Page>) {
        let unposted = (self.next, Cursor { page: self.pages.len(), offset: 0 });
        let (mut done, mut remaining, mut reached) = (Vec::new(), Vec::new(), Cursor::default());
        for (start, end) in self.open.iter().map(|(&start, &end)| (start, end)).chain([unposted]) {
            done.extend(self.between(reached..start));
            remaining.extend(self.between(start..end));
            reached = end;
        }
        (done, remaining)
    }

    /// The pages in `range`, of which the first and the last may be cut.
    pub fn between(&self, range: Range<Cursor>) -> impl Iterator<Item = Page> {
        let Range { start, end } = range;
        pages_in(&range).map(move |index| {
            let page = &self.pages[index];
            let from = if index == start.page { start.offset } else { 0 };
            page.part(from..if index == end.page { end.offset } else { page.len })
        })
    }
}

/// The indices of the pages that `range` has some part of.
fn pages_in(Range { start, end }: &Range<Cursor>) -> Range<usize> {
    start.page..if start < end { end.page + usize::from(end.offset > 0) } else { start.page }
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
            let mut finished = Vec::new();
            for _ in 0..random.u8(..30) {
                let (mut pieces, limit) = (Vec::new(), random.usize(1..5));
                let Some(batch) = plan.next_batch(limit, PIECE, |piece| pieces.push(piece)) else {
                    break;
                };
                assert!(pieces.len() <= limit && pieces.iter().all(|p| p.len <= plan.piece));
                let part = match random.u8(..3) {
                    0 => plan.complete(batch, None),
                    1 => {
                        pieces.truncate(random.usize(..pieces.len()));
                        plan.complete(batch, Some(pieces.len()))
                    }
                    _ => {
                        pieces.clear();
                        None
                    }
                };
                finished.extend(part.into_iter().flat_map(|part| plan.pages_finished_by(part)));
                done.extend(bytes(&pieces));
            }
            let mut remaining = bytes(&pages);
            remaining.retain(|byte| !done.contains(byte));
            let progress = plan.done_and_remaining();
            assert_eq!((bytes(&progress.0), bytes(&progress.1)), (done, remaining), "seed {seed}");
            let is_left = |index: usize| progress.1.iter().any(|page| page.local / 100 == index);
            let whole = Vec::from_iter((0..pages.len()).filter(|&index| !is_left(index)));
            assert_eq!(finished, whole, "seed {seed}");
        }
    }

    #[test]
    fn each_byte_succeeds_once_however_often_its_batches_are_retried() {
        for seed in 0..2000 {
            let mut random = fastrand::Rng::with_seed(seed);
            let pages = Vec::from_iter((0..6).map(|at| Page::new(at * 100, 0, random.usize(..40))));
            let (mut plan, mut in_flight, mut done) = (Plan::new(pages.clone(), 7), vec![], vec![]);
            loop {
                let mut pieces = Vec::new();
                let (limit, max_len) = (random.usize(1..5), random.usize(1..30));
                let batch = plan.next_batch(limit, max_len, |piece| pieces.push(piece));
                in_flight.extend(batch.map(|batch| (batch, pieces)));
                if in_flight.is_empty() {
                    break;
                } else if random.bool() {
                    let (batch, pieces) = in_flight.swap_remove(random.usize(..in_flight.len()));
                    if random.u8(..3) == 0 {
                        plan.retry(batch);
                    } else {
                        plan.complete(batch, None);
                        done.extend(bytes(&pieces));
                    }
                }
            }
            done.sort_unstable();
            assert_eq!((done, plan.done_and_remaining().1), (bytes(&pages), vec![]), "seed {seed}");
        }
    }

    #[test]
    fn a_page_past_four_gibibytes_is_cut_into_bounded_batches() {
        let (mut plan, mut end) = (Plan::new(vec![Page::new(0, 7, 5 << 30)], PIECE), 0);
        let mut follow = |piece: Page| {
            assert_eq!(piece, Page::new(end, end as u64 + 7, PIECE));
            end += PIECE;
        };
        assert_eq!(std::iter::from_fn(|| plan.next_batch(16, PIECE, &mut follow)).count(), 5 << 10);
    }
}
