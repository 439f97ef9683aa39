//! A frame with room around it for its packet.

use std::ops::{Deref, DerefMut};

use rdma_core::wire::vnic::{HEADER_LEN, max_frame_len};

use crate::{Buffer, Error, ErrorKind, Result};

/// An Ethernet frame, without its check sequence, in one of a carrier's buffers. It is never copied
/// to become a packet, and one that was received can be sent from any port of the same carrier.
///
/// Dropping it returns the buffer.
#[derive(Debug)]
pub struct Frame(Buffer);

impl Frame {
    /// The frame of `len` bytes after the room for a header.
    pub(super) fn new(mut buffer: Buffer, len: usize) -> Result<Self> {
        buffer.set_len(HEADER_LEN + len).map(|()| Self(buffer))
    }

    /// The longest frame that the buffer holds. The port's MTU may allow less.
    pub fn capacity(&self) -> usize {
        max_frame_len(self.0.capacity())
    }

    /// Changes the length and none of the bytes. Growing uncovers what an earlier frame left.
    pub fn set_len(&mut self, len: usize) -> Result<()> {
        if len > self.capacity() {
            let message = format!("a frame here has at most {} bytes, not {len}", self.capacity());
            return Err(Error::new(ErrorKind::MessageTooLarge, message));
        }
        self.0.set_len(HEADER_LEN + len)
    }

    /// Replaces the contents with `bytes`.
    pub fn copy_from(&mut self, bytes: &[u8]) -> Result<()> {
        self.set_len(bytes.len()).map(|()| self.copy_from_slice(bytes))
    }

    /// Lets `read` fill all that follows the header's room. That is more than the capacity, so a
    /// frame that was cut to fit is too long to be sent.
    #[cfg(feature = "tap")]
    pub(super) fn fill<E>(
        &mut self,
        read: impl FnOnce(&mut [u8]) -> Result<usize, E>,
    ) -> Result<(), E> {
        let _ = self.0.set_len(self.0.capacity());
        read(self).map(|len| _ = self.0.set_len(HEADER_LEN + len))
    }

    /// Lets `wrap` make a packet of the whole buffer and the frame's length, and cuts the buffer to
    /// the length that it gives. Otherwise the frame comes back.
    #[inline]
    pub(super) fn into_packet<T, E>(
        mut self,
        wrap: impl FnOnce(&mut [u8], usize) -> Result<(usize, T), E>,
    ) -> Result<(Buffer, T), (Self, E)> {
        let frame_len = self.len();
        let _ = self.0.set_len(self.0.capacity());
        let wrapped = wrap(&mut self.0, frame_len);
        let _ = self.0.set_len(wrapped.as_ref().map_or(HEADER_LEN + frame_len, |packet| packet.0));
        match wrapped {
            Ok((_, metadata)) => Ok((self.0, metadata)),
            Err(error) => Err((self, error)),
        }
    }
}

impl Deref for Frame {
    type Target = [u8];

    #[inline]
    fn deref(&self) -> &[u8] {
        &self.0[HEADER_LEN..]
    }
}

impl DerefMut for Frame {
    #[inline]
    fn deref_mut(&mut self) -> &mut [u8] {
        &mut self.0[HEADER_LEN..]
    }
}

impl AsRef<[u8]> for Frame {
    fn as_ref(&self) -> &[u8] {
        self
    }
}
