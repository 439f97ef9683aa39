//! The messages with which a client steers its server's half of a bidirectional run.

use std::time::Duration;

/// Every byte of a measured message has this value, with which no control message starts.
pub const PAYLOAD_BYTE: u8 = 0x5a;

pub enum Control {
    /// Asks the server to start operations of this size.
    Start {
        size: u32,
    },
    Stop,
    /// The server's answer to `Stop`, which follows its last operation.
    Done {
        operations: u64,
        elapsed: Duration,
    },
}

impl Control {
    pub fn to_bytes(&self) -> Vec<u8> {
        match *self {
            Self::Start { size } => [&[1], &size.to_be_bytes()[..]].concat(),
            Self::Stop => vec![2],
            Self::Done { operations, elapsed } => {
                let nanos = elapsed.as_nanos() as u64;
                [&[3], &operations.to_be_bytes()[..], &nanos.to_be_bytes()].concat()
            }
        }
    }

    /// Returns `None` for a measured message.
    pub fn parse(bytes: &[u8]) -> Option<Self> {
        Some(match bytes {
            [1, size @ ..] => Self::Start { size: u32::from_be_bytes(size.try_into().ok()?) },
            [2] => Self::Stop,
            [3, words @ ..] => {
                let [operations, nanos] =
                    words.as_chunks().0.first_chunk()?.map(u64::from_be_bytes);
                Self::Done { operations, elapsed: Duration::from_nanos(nanos) }
            }
            _ => return None,
        })
    }
}
