//! The scatter/gather lists of a queue's requests, kept end to end so that posting allocates nothing.

use std::collections::VecDeque;

use crate::buffer::Span;

/// One request's scatter/gather list. Most have only one span, and so need nothing of the [`SgQueue`].
#[derive(Clone, Copy)]
pub(super) struct SgList {
    first: Span,
    /// The index of the second span, counted from the first that the queue ever held. It may wrap.
    start: u32,
    /// How many spans follow the first.
    others: u32,
    /// The total length in bytes.
    pub len: usize,
}

pub(super) struct SgQueue {
    spans: VecDeque<Span>,
    /// How many spans have ever been removed.
    popped: u32,
}

impl SgQueue {
    /// Reserves room for `depth` lists.
    pub fn new(depth: usize, max_segments: usize) -> Self {
        Self { spans: VecDeque::with_capacity(depth * max_segments.saturating_sub(1)), popped: 0 }
    }

    #[inline]
    pub fn push(&mut self, spans: impl IntoIterator<Item = Span>) -> SgList {
        let mut spans = spans.into_iter();
        let first = spans.next().unwrap_or(Span::EMPTY);
        let start = self.popped.wrapping_add(self.spans.len() as u32);
        let mut list = SgList { first, start, others: 0, len: first.len() };
        for span in spans {
            self.spans.push_back(span);
            list.others += 1;
            list.len += span.len();
        }
        list
    }

    /// Removes `list`, which must be the oldest.
    #[inline]
    pub fn pop(&mut self, list: SgList) {
        (0..list.others).for_each(|_| _ = self.spans.pop_front());
        self.popped = self.popped.wrapping_add(list.others);
    }

    /// Yields the parts of the list's spans that hold `len` bytes from `offset` on.
    #[inline]
    pub fn parts(
        &self,
        list: SgList,
        mut offset: usize,
        mut len: usize,
    ) -> impl Iterator<Item = Span> {
        let second = list.start.wrapping_sub(self.popped) as usize;
        (0..1 + list.others as usize).filter_map(move |index| {
            let span = if index == 0 { list.first } else { self.spans[second + index - 1] };
            let skipped = offset.min(span.len());
            let taken = len.min(span.len() - skipped);
            (offset, len) = (offset - skipped, len - taken);
            span.get(skipped, taken)
        })
    }

    #[inline]
    pub fn scatter(&self, list: SgList, offset: usize, mut bytes: &[u8]) {
        if let Some(part) = list.first.get(offset, bytes.len()) {
            return part.write_packet(bytes);
        }
        for part in self.parts(list, offset, bytes.len()) {
            part.write(bytes);
            bytes = &bytes[part.len()..];
        }
    }
}
