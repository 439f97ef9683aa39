//! An Ethernet frame, with space around it for its packet's header and trailer.

use std::ops::{Deref, DerefMut};

use rdma_core::wire::vnic::{HEADER_LEN, max_frame_len};
use rdma_core::{Buffer, Error, ErrorKind, Result};

/// An Ethernet frame, without its check sequence, in one of a carrier's buffers. It dereferences to
/// the frame's bytes.
///
/// A frame becomes a packet without being copied. One that was received can be sent on from any
/// port of the same carrier. Dropping it returns the buffer to the carrier.
#[derive(Debug)]
pub struct Frame(Buffer);

impl Frame {
    /// Wraps a buffer that has a frame of `len` bytes after the space for the packet's header.
    pub(super) fn new(mut buffer: Buffer, len: usize) -> Result<Self> {
        buffer.set_len(HEADER_LEN + len).map(|()| Self(buffer))
    }

    /// The longest frame that the buffer holds. The port's MTU may allow less.
    pub fn capacity(&self) -> usize {
        max_frame_len(self.0.capacity())
    }

    /// Changes the length without writing any bytes. A longer frame exposes whatever an earlier one
    /// left in the buffer.
    ///
    /// # Errors
    ///
    /// Fails with [`MessageTooLarge`](ErrorKind::MessageTooLarge) if `len` exceeds the
    /// [capacity](Self::capacity).
    pub fn set_len(&mut self, len: usize) -> Result<()> {
        if len > self.capacity() {
            let message = format!("a frame here has at most {} bytes, not {len}", self.capacity());
            return Err(Error::new(ErrorKind::MessageTooLarge, message));
        }
        self.0.set_len(HEADER_LEN + len)
    }

    /// Replaces the contents with `bytes`.
    ///
    /// # Errors
    ///
    /// Fails with [`MessageTooLarge`](ErrorKind::MessageTooLarge) if they exceed the
    /// [capacity](Self::capacity).
    pub fn copy_from(&mut self, bytes: &[u8]) -> Result<()> {
        self.set_len(bytes.len()).map(|()| self.copy_from_slice(bytes))
    }

    /// Lets `read` fill the whole buffer after the header's space. That is more than the frame's
    /// capacity on purpose: a frame that `read` had to truncate is then still too long, and is
    /// dropped instead of being sent incomplete.
    #[cfg(feature = "tap")]
    pub(super) fn fill<E>(
        &mut self,
        read: impl FnOnce(&mut [u8]) -> Result<usize, E>,
    ) -> Result<(), E> {
        let _ = self.0.set_len(self.0.capacity());
        read(self).map(|len| _ = self.0.set_len(HEADER_LEN + len))
    }

    /// Turns the frame into a packet. `wrap` gets the whole buffer and the frame's length, and
    /// returns the packet's length. If it fails, the frame is handed back.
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
