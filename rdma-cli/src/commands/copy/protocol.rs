//! What the two ends of a copy tell each other. `docs/bulk.md` has the format.

use rdma_async::RemoteRegion;

use super::Result;
use crate::commands::reason;

/// The magic, and the version.
const PREAMBLE: &[u8] = b"RDCP\0\0\0\x01";

pub const CHUNK: usize = 1 << 20;
/// How many chunks the receiver's window holds. Four fit in the usual `ulimit -l` of 8 MiB.
pub const SLOTS: u64 = 4;
pub const WINDOW: usize = SLOTS as usize * CHUNK;

/// Where chunk `index` of a file lies in the window, and its length: 0 past the end.
pub fn chunk(file_len: u64, index: u64) -> (usize, usize) {
    let rest = file_len.saturating_sub(index.saturating_mul(CHUNK as u64));
    ((index % SLOTS) as usize * CHUNK, rest.min(CHUNK as u64) as usize)
}

pub fn chunk_count(file_len: u64) -> u64 {
    file_len.div_ceil(CHUNK as u64)
}

pub fn offer(file_len: u64) -> Vec<u8> {
    [PREAMBLE, &file_len.to_be_bytes()].concat()
}

pub fn parse_offer(bytes: &[u8]) -> Option<u64> {
    bytes.strip_prefix(PREAMBLE)?.first_chunk().copied().map(u64::from_be_bytes)
}

pub fn answer(window: RemoteRegion) -> Vec<u8> {
    [PREAMBLE, &window.to_bytes()].concat()
}

pub fn parse_answer(bytes: &[u8]) -> Option<RemoteRegion> {
    RemoteRegion::from_bytes(bytes.strip_prefix(PREAMBLE)?).ok()
}

/// A message from the receiver.
#[derive(Debug, PartialEq, Eq)]
pub enum Reply {
    /// The receiver has copied the oldest chunk out of the window, so its slot can be reused.
    Freed,
    Stored,
    Failed(String),
}

impl Reply {
    pub fn encode(&self) -> Vec<u8> {
        match self {
            Self::Freed => vec![1],
            Self::Stored => vec![2],
            Self::Failed(why) => reason::encode(why),
        }
    }

    pub fn parse(bytes: &[u8]) -> Result<Self> {
        match bytes {
            [1] => Ok(Self::Freed),
            [2] => Ok(Self::Stored),
            _ => reason::parse(bytes)
                .map(Self::Failed)
                .ok_or_else(|| "the receiver sent a message that is not part of a copy".into()),
        }
    }
}
