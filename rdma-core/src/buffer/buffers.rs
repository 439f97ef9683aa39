//! A request's scatter/gather list.

use std::ops::{Deref, DerefMut};
use std::slice;

use super::Buffer;

/// The buffers of one request, in order: one, several for scatter/gather, or (by default) none.
#[doc(alias("sg_list"))]
#[derive(Debug)]
pub struct Buffers(List);

#[derive(Debug)]
enum List {
    One(Buffer),
    Many(Vec<Buffer>),
}

impl Buffers {
    /// The first buffer. Any others are dropped.
    #[inline]
    pub fn into_first(self) -> Option<Buffer> {
        match self.0 {
            List::One(buffer) => Some(buffer),
            List::Many(buffers) => buffers.into_iter().next(),
        }
    }

    /// All the buffers. Allocates if there is one that did not come in a `Vec`.
    pub fn into_vec(self) -> Vec<Buffer> {
        match self.0 {
            List::One(buffer) => vec![buffer],
            List::Many(buffers) => buffers,
        }
    }

    /// The buffer, if there is one that did not come in a `Vec`.
    #[inline]
    pub(crate) fn single(&self) -> Option<&Buffer> {
        if let List::One(buffer) = &self.0 { Some(buffer) } else { None }
    }

    /// Spreads a length of `len` over the buffers, filling each before the next.
    #[inline(always)]
    pub(crate) fn set_filled_len(&mut self, mut len: u32) {
        match &mut self.0 {
            List::One(buffer) => buffer.fill_from(&mut len),
            List::Many(buffers) => buffers.iter_mut().for_each(|it| it.fill_from(&mut len)),
        }
    }

    #[inline]
    pub(crate) fn total_len(&self) -> usize {
        self.iter().map(|buffer| buffer.len()).sum()
    }
}

impl Default for Buffers {
    fn default() -> Self {
        Vec::new().into()
    }
}

impl From<Buffer> for Buffers {
    #[inline]
    fn from(buffer: Buffer) -> Self {
        Self(List::One(buffer))
    }
}

impl From<Vec<Buffer>> for Buffers {
    fn from(buffers: Vec<Buffer>) -> Self {
        Self(List::Many(buffers))
    }
}

impl Deref for Buffers {
    type Target = [Buffer];

    #[inline]
    fn deref(&self) -> &[Buffer] {
        match &self.0 {
            List::One(buffer) => slice::from_ref(buffer),
            List::Many(buffers) => buffers,
        }
    }
}

impl DerefMut for Buffers {
    #[inline]
    fn deref_mut(&mut self) -> &mut [Buffer] {
        match &mut self.0 {
            List::One(buffer) => slice::from_mut(buffer),
            List::Many(buffers) => buffers,
        }
    }
}
