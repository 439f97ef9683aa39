//! The scatter/gather lists of a queue's requests, kept end to end so that posting allocates nothing.

use std::collections::VecDeque;

use crate::buffer::Span;

/// Where one request's scatter/gather list lies in an [`SgQueue`].
#[derive(Clone, Copy)]
pub(super) struct SgList {
    /// The index of the first span, counted from the first that was ever pushed. It may wrap.
    start: usize,
    count: usize,
    /// The total length in bytes.
    pub len: usize,
}

pub(super) struct SgQueue {
    spans: VecDeque<Span>,
    /// How many spans have ever been removed.
    popped: usize,
}

impl SgQueue {
    pub fn new(capacity: usize) -> Self {
        Self { spans: VecDeque::with_capacity(capacity), popped: 0 }
    }

    #[inline]
    pub fn push(&mut self, spans: impl IntoIterator<Item = Span>) -> SgList {
        let mut list =
            SgList { start: self.popped.wrapping_add(self.spans.len()), count: 0, len: 0 };
        for span in spans {
            self.spans.push_back(span);
            list.count += 1;
            list.len += span.len();
        }
        list
    }

    /// Removes `list`, which must be the oldest.
    #[inline]
    pub fn pop(&mut self, list: SgList) {
        (0..list.count).for_each(|_| _ = self.spans.pop_front());
        self.popped = self.popped.wrapping_add(list.count);
    }

    /// Yields the parts of the list's spans that hold `len` bytes from `offset` on.
    #[inline]
    pub fn parts(
        &self,
        list: SgList,
        mut offset: usize,
        mut len: usize,
    ) -> impl Iterator<Item = Span> {
        let first = list.start.wrapping_sub(self.popped);
        self.spans.range(first..first + list.count).filter_map(move |span| {
            let skipped = offset.min(span.len());
            let taken = len.min(span.len() - skipped);
            (offset, len) = (offset - skipped, len - taken);
            span.get(skipped, taken)
        })
    }

    #[inline]
    pub fn scatter(&self, list: SgList, offset: usize, mut bytes: &[u8]) {
        for part in self.parts(list, offset, bytes.len()) {
            part.write(bytes);
            bytes = &bytes[part.len()..];
        }
    }
}
