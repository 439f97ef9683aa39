//! The scatter/gather lists of a queue's requests, kept end to end so that posting allocates nothing.

use std::collections::VecDeque;

use crate::buffer::Span;

/// One request's list.
#[derive(Clone, Copy)]
pub(crate) struct Extent {
    /// Counts from the first span ever pushed, wrapping.
    start: usize,
    count: usize,
    /// In bytes.
    pub len: usize,
}

pub(crate) struct SpanQueue {
    spans: VecDeque<Span>,
    released: usize,
}

impl SpanQueue {
    pub fn new(capacity: usize) -> Self {
        Self { spans: VecDeque::with_capacity(capacity), released: 0 }
    }

    #[inline]
    pub fn push(&mut self, spans: impl IntoIterator<Item = Span>) -> Extent {
        let mut extent =
            Extent { start: self.released.wrapping_add(self.spans.len()), count: 0, len: 0 };
        for span in spans {
            self.spans.push_back(span);
            extent.count += 1;
            extent.len += span.len();
        }
        extent
    }

    /// Forgets the oldest list.
    #[inline]
    pub fn release(&mut self, extent: Extent) {
        (0..extent.count).for_each(|_| _ = self.spans.pop_front());
        self.released = self.released.wrapping_add(extent.count);
    }

    /// The pieces that hold `len` bytes from `offset` on.
    #[inline]
    pub fn parts(
        &self,
        extent: Extent,
        mut offset: usize,
        mut len: usize,
    ) -> impl Iterator<Item = Span> {
        let first = extent.start.wrapping_sub(self.released);
        self.spans.range(first..first + extent.count).filter_map(move |span| {
            let skipped = offset.min(span.len());
            let taken = len.min(span.len() - skipped);
            (offset, len) = (offset - skipped, len - taken);
            span.get(skipped, taken)
        })
    }

    #[inline]
    pub fn scatter(&self, extent: Extent, offset: usize, mut bytes: &[u8]) {
        for part in self.parts(extent, offset, bytes.len()) {
            part.write(bytes);
            bytes = &bytes[part.len()..];
        }
    }
}
