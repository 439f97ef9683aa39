//! A peer's memory that is reached through several devices, each of which has a key of its own.

use std::sync::Arc;

use zerocopy::network_endian::{U32, U64};
use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout};

use super::RemoteRegion;
use crate::error::{Error, Result};

const MAGIC: [u8; 4] = *b"RMEM";
const VERSION: u8 = 1;

/// A peer's memory, with a key for each way of reaching it. Like a [`RemoteRegion`], it is a secret.
///
/// Each key has a *scope*: the [`uid`](crate::ProtectionDomain::uid) of the protection domain in
/// which it works, or the id of the one rail on which it does. Scopes are random, so a descriptor
/// from before a peer's restart matches nothing, and is refused before anything is posted.
///
/// # Examples
///
/// ```
/// use rdma_core::*;
///
/// let device = Device::open(Device::SOFT)?;
/// let (first, second) = (ProtectionDomain::new(&device)?, ProtectionDomain::new(&device)?);
/// let memory = first.expose(vec![0; 8], Access::READ)?;
/// memory.register_in(&second)?;
/// let remote = RemoteMemory::from_bytes(&memory.remote_memory().to_bytes())?;
/// assert_eq!(remote.region(first.uid()), Some(memory.remote()));
/// assert!(remote.region(second.uid()).is_some());
/// # Ok::<_, Error>(())
/// ```
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
#[cfg_attr(
    feature = "serde",
    derive(serde::Serialize, serde::Deserialize),
    serde(into = "Vec<u8>", try_from = "Vec<u8>")
)]
pub struct RemoteMemory {
    /// The address and the length. Its key is unused.
    range: RemoteRegion,
    grant: u64,
    keys: Arc<[(u64, u32)]>,
}

#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct Header {
    magic: [u8; 4],
    version: u8,
    keys: u8,
    address: U64,
    len: U64,
    grant: U64,
}

#[derive(FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
struct Key {
    scope: U64,
    key: U32,
}

impl RemoteMemory {
    /// The most keys that one descriptor has, and so the most domains that a memory is exposed in.
    pub const MAX_KEYS: usize = 64;
    /// The scope of a key that came from a [`RemoteRegion`], which does not say where it works.
    pub const UNKNOWN_SCOPE: u64 = 0;

    /// The memory at `region`, with these scopes and keys instead of the region's own key. `grant`
    /// is the id by which more keys can be asked for, if they can. Keys past the limit are left out.
    pub fn new(
        region: RemoteRegion,
        grant: Option<u64>,
        keys: impl IntoIterator<Item = (u64, u32)>,
    ) -> Self {
        Self {
            range: RemoteRegion::new(region.address(), region.len(), 0),
            grant: grant.unwrap_or(0),
            keys: keys.into_iter().take(Self::MAX_KEYS).collect(),
        }
    }

    /// The length in bytes.
    pub fn len(&self) -> u64 {
        self.range.len()
    }

    /// Whether the length is zero.
    pub fn is_empty(&self) -> bool {
        self.range.is_empty()
    }

    /// The id of the grant that this describes, if it describes one.
    pub fn grant(&self) -> Option<u64> {
        (self.grant != 0).then_some(self.grant)
    }

    /// The memory as it is reached within `scope`, if there is a key for that.
    pub fn region(&self, scope: u64) -> Option<RemoteRegion> {
        self.keys.iter().find(|key| key.0 == scope).map(|key| self.with_key(key.1))
    }

    /// The memory as it is reached by a key that was learnt in another way.
    pub fn with_key(&self, key: u32) -> RemoteRegion {
        RemoteRegion::new(self.range.address(), self.range.len(), key)
    }

    /// The `len` bytes from `offset` on. The keys still open the whole.
    ///
    /// # Errors
    ///
    /// `InvalidInput` if they are not all within this memory.
    pub fn slice(&self, offset: u64, len: u64) -> Result<Self> {
        Ok(Self { range: self.range.slice(offset, len)?, ..self.clone() })
    }

    /// Encodes the descriptor, in 30 bytes and 12 more for each key.
    pub fn to_bytes(&self) -> Vec<u8> {
        let header = Header {
            magic: MAGIC,
            version: VERSION,
            keys: self.keys.len() as u8,
            address: self.range.address().into(),
            len: self.range.len().into(),
            grant: self.grant.into(),
        };
        let keys =
            self.keys.iter().map(|&(scope, key)| Key { scope: scope.into(), key: key.into() });
        [header.as_bytes(), Vec::from_iter(keys).as_bytes()].concat()
    }

    /// Reads what [`to_bytes`](Self::to_bytes) wrote from the start of `bytes`, or exactly the 20
    /// bytes of a [`RemoteRegion`].
    ///
    /// # Errors
    ///
    /// `InvalidInput` if the bytes are neither, are cut short, or are of a later version.
    pub fn from_bytes(bytes: &[u8]) -> Result<Self> {
        let invalid = |problem: String| Error::invalid(format!("a remote memory {problem}"));
        let cut_short = || invalid(format!("is cut short, at {} bytes", bytes.len()));
        if !bytes.starts_with(&MAGIC) {
            return match bytes.len() {
                RemoteRegion::ENCODED_LEN => RemoteRegion::from_bytes(bytes).map(Self::from),
                _ => Err(invalid("starts with \"RMEM\", or is a region of 20 bytes".into())),
            };
        } else if let Some(version) = bytes.get(MAGIC.len()).filter(|&&it| it != VERSION) {
            return Err(invalid(format!(
                "has version {version}, and only {VERSION} is known here"
            )));
        }
        let (header, rest) = Header::read_from_prefix(bytes).map_err(|_| cut_short())?;
        if usize::from(header.keys) > Self::MAX_KEYS {
            return Err(invalid(format!(
                "has at most {} keys, not {}",
                Self::MAX_KEYS,
                header.keys
            )));
        }
        let (keys, _) = <[Key]>::ref_from_prefix_with_elems(rest, header.keys.into())
            .map_err(|_| cut_short())?;
        let range = RemoteRegion::new(header.address.get(), header.len.get(), 0);
        let keys = keys.iter().map(|key| (key.scope.get(), key.key.get()));
        Ok(Self::new(range, Some(header.grant.get()), keys))
    }
}

impl From<RemoteRegion> for RemoteMemory {
    fn from(region: RemoteRegion) -> Self {
        Self::new(region, None, [(Self::UNKNOWN_SCOPE, region.key())])
    }
}

impl From<RemoteMemory> for Vec<u8> {
    fn from(memory: RemoteMemory) -> Self {
        memory.to_bytes()
    }
}

impl TryFrom<Vec<u8>> for RemoteMemory {
    type Error = Error;

    fn try_from(bytes: Vec<u8>) -> Result<Self> {
        Self::from_bytes(&bytes)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_encoding_is_fixed_and_anything_else_is_refused_with_a_reason() {
        let region = RemoteRegion::new(0x0102, 0x30, 9);
        let memory = RemoteMemory::new(region, Some(4), [(5, 6)]);
        let number = |value: u64| value.to_be_bytes();
        let parts: [&[u8]; _] = [
            b"RMEM\x01\x01",
            &number(0x0102),
            &number(0x30),
            &number(4),
            &number(5),
            &[0, 0, 0, 6],
        ];
        let mut bytes = parts.concat();
        assert_eq!(memory.to_bytes(), bytes);
        assert_eq!(RemoteMemory::from_bytes(&bytes).unwrap(), memory);
        assert!((0..bytes.len()).all(|len| RemoteMemory::from_bytes(&bytes[..len]).is_err()));
        bytes[4] = 2;
        assert!(RemoteMemory::from_bytes(&bytes).unwrap_err().to_string().contains("version 2"));

        let old = RemoteMemory::from_bytes(&region.to_bytes()).unwrap();
        assert_eq!(old.region(RemoteMemory::UNKNOWN_SCOPE), Some(region));
    }
}
