//! The first message in each direction.

use bytes::{Buf, BufMut};
use rdma_async::Result;

use super::violation;

const MAGIC: &[u8; 8] = b"rdma-rpc";
const VERSION: u8 = 1;

/// Which end of a connection. A hello says so, which tells a server from an echo of the client.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Side {
    Client = 0,
    Server = 1,
}

impl Side {
    pub fn other(self) -> Self {
        if self == Self::Client { Self::Server } else { Self::Client }
    }
}

/// The limits that one end asks for, or that both have agreed on.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Hello {
    pub max_message_size: usize,
    pub max_calls: usize,
    pub max_body_size: usize,
    pub max_bytes: usize,
}

impl Hello {
    const LEN: usize = 32;
    /// The smallest `max_message_size`. It has room for any frame that has no inline body.
    pub const MIN_MESSAGE_SIZE: usize = 64;

    /// All but `max_bytes` must fit in 32 bits.
    pub fn emit(&self, sender: Side) -> Vec<u8> {
        let mut bytes = MAGIC.to_vec();
        bytes.extend([sender as u8, VERSION, VERSION, 0]);
        bytes.put_u32(self.max_message_size as u32);
        bytes.put_u32(self.max_calls as u32);
        bytes.put_u32(self.max_body_size as u32);
        bytes.put_u64(self.max_bytes as u64);
        bytes
    }

    /// Ignores any bytes after the known fields, where later versions may add theirs.
    pub fn parse(message: &[u8], sender: Side) -> Result<Self> {
        let fields = message.strip_prefix(MAGIC).and_then(<[u8]>::split_first_chunk);
        let Some((&[side, oldest, newest, _], mut fields)) = fields else {
            return Err(violation("does not speak rdma-rpc"));
        };
        if side != sender as u8 {
            let wanted = if sender == Side::Client { "client" } else { "server" };
            return Err(violation(format_args!("is not an rdma-rpc {wanted}")));
        } else if !(oldest..=newest).contains(&VERSION) {
            return Err(violation(format_args!(
                "speaks versions {oldest} to {newest} of rdma-rpc, and this end only {VERSION}"
            )));
        } else if message.len() < Self::LEN {
            return Err(violation("sent a hello that is cut short"));
        }
        let hello = Self {
            max_message_size: fields.get_u32() as usize,
            max_calls: fields.get_u32() as usize,
            max_body_size: fields.get_u32() as usize,
            max_bytes: fields.get_u64().try_into().unwrap_or(usize::MAX),
        };
        if hello.max_message_size < Self::MIN_MESSAGE_SIZE
            || hello.max_calls == 0
            || hello.max_bytes < hello.max_body_size
        {
            return Err(violation(format_args!("has limits that allow no call: {hello:?}")));
        }
        Ok(hello)
    }

    /// The limits that hold between two ends.
    pub fn agree(&self, peer: &Self) -> Self {
        Self {
            max_message_size: self.max_message_size.min(peer.max_message_size),
            max_calls: self.max_calls.min(peer.max_calls),
            max_body_size: self.max_body_size.min(peer.max_body_size),
            max_bytes: self.max_bytes.min(peer.max_bytes),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const HELLO: Hello =
        Hello { max_message_size: 0x2000, max_calls: 2, max_body_size: 3, max_bytes: 4 };
    const BYTES: &[u8] = b"rdma-rpc\x01\x01\x01\0\0\0\x20\0\0\0\0\x02\0\0\0\x03\0\0\0\0\0\0\0\x04";

    #[test]
    fn the_encoding_is_fixed() {
        assert_eq!(HELLO.emit(Side::Server), BYTES);
        assert_eq!(Hello::parse(BYTES, Side::Server).unwrap(), HELLO);
    }

    #[test]
    fn a_later_version_that_still_speaks_this_one_is_understood() {
        let mut later = [BYTES, b"more"].concat();
        later[10] = 9;
        assert_eq!(Hello::parse(&later, Side::Server).unwrap(), HELLO);
    }

    #[test]
    fn a_bad_hello_is_refused_with_its_cause() {
        let cases = [
            (0, b'R', "does not speak"),
            (8, 0, "not an rdma-rpc server"),
            (9, 2, "versions 2 to 1"),
            (14, 0, "allow no call"),
            (19, 0, "allow no call"),
            (31, 2, "allow no call"),
        ];
        for (offset, byte, words) in cases {
            let mut bytes = BYTES.to_vec();
            bytes[offset] = byte;
            let error = Hello::parse(&bytes, Side::Server).unwrap_err();
            assert!(error.to_string().contains(words), "{error}");
        }
        assert!((0..BYTES.len()).all(|len| Hello::parse(&BYTES[..len], Side::Server).is_err()));
    }
}
