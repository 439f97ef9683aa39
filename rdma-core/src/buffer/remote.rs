//! A peer's exposed memory, as seen from here.

use zerocopy::network_endian::{U32, U64};
use zerocopy::{FromBytes, IntoBytes};

use crate::error::{Error, Result};

/// An address, a length and a key: what a READ or a WRITE needs to know of a peer's memory.
/// Whoever holds it can access that memory, so treat it as a secret.
///
/// # Examples
///
/// ```
/// use rdma_core::RemoteRegion;
///
/// let sent = RemoteRegion::new(0x1000, 4096, 7).to_bytes();
/// let second_half = RemoteRegion::from_bytes(&sent)?.slice(2048, 2048)?;
/// assert_eq!(second_half.address(), 0x1800);
/// # Ok::<_, rdma_core::Error>(())
/// ```
#[doc(alias("rkey", "remote_addr"))]
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[cfg_attr(feature = "serde", derive(serde::Serialize, serde::Deserialize))]
pub struct RemoteRegion {
    address: u64,
    len: u64,
    key: u32,
}

#[derive(FromBytes, IntoBytes)]
#[repr(C)]
struct Encoded {
    address: U64,
    len: U64,
    key: U32,
}

impl RemoteRegion {
    /// The length of [`to_bytes`](Self::to_bytes).
    pub const ENCODED_LEN: usize = 20;

    /// The region that a peer described in a format of its own.
    pub const fn new(address: u64, len: u64, key: u32) -> Self {
        Self { address, len, key }
    }

    /// The address of the first byte, in the peer's process.
    pub const fn address(&self) -> u64 {
        self.address
    }

    /// The length in bytes.
    pub const fn len(&self) -> u64 {
        self.len
    }

    /// Whether the length is zero.
    pub const fn is_empty(&self) -> bool {
        self.len == 0
    }

    /// The remote key.
    pub const fn key(&self) -> u32 {
        self.key
    }

    /// The `len` bytes from `offset` on.
    ///
    /// # Errors
    ///
    /// `InvalidInput` if they are not all within this region.
    pub fn slice(&self, offset: u64, len: u64) -> Result<Self> {
        let fits = offset.checked_add(len).is_some_and(|end| end <= self.len);
        match self.address.checked_add(offset) {
            Some(address) if fits => Ok(Self { address, len, key: self.key }),
            _ => Err(Error::invalid(format!(
                "{len} bytes at offset {offset} lie outside a remote region of {}",
                self.len
            ))),
        }
    }

    /// The address (8 bytes), length (8) and key (4), each big-endian.
    pub fn to_bytes(&self) -> [u8; Self::ENCODED_LEN] {
        let Self { address, len, key } = *self;
        zerocopy::transmute!(Encoded { address: address.into(), len: len.into(), key: key.into() })
    }

    /// Reads what [`to_bytes`](Self::to_bytes) wrote from the start of `bytes`. What follows is
    /// ignored, since private data arrives padded.
    ///
    /// # Errors
    ///
    /// `InvalidInput` if there are fewer than 20 bytes.
    pub fn from_bytes(bytes: &[u8]) -> Result<Self> {
        let (encoded, _) = Encoded::read_from_prefix(bytes).map_err(|_| {
            let (expected, found) = (Self::ENCODED_LEN, bytes.len());
            Error::invalid(format!("a remote region takes {expected} bytes, not {found}"))
        })?;
        Ok(Self::new(encoded.address.get(), encoded.len.get(), encoded.key.get()))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_encoding_is_fixed() {
        let region = RemoteRegion::new(0x0102_0304_0506_0708, 0x1000, 0xaabb_ccdd);
        let bytes = [1, 2, 3, 4, 5, 6, 7, 8, 0, 0, 0, 0, 0, 0, 0x10, 0, 0xaa, 0xbb, 0xcc, 0xdd];
        assert_eq!(region.to_bytes(), bytes);
        assert_eq!(RemoteRegion::from_bytes(&bytes).unwrap(), region);
        assert!(RemoteRegion::from_bytes(&bytes[..19]).is_err());
    }

    #[test]
    fn slices_stay_inside() {
        let region = RemoteRegion::new(100, 10, 7);
        assert_eq!(region.slice(4, 6).unwrap(), RemoteRegion::new(104, 6, 7));
        assert!(region.slice(4, 7).is_err());
        assert!(region.slice(u64::MAX, 2).is_err());
        assert!(RemoteRegion::new(u64::MAX, 10, 7).slice(1, 1).is_err());
    }
}
