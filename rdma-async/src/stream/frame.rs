//! The stream's messages. The header is the SEND's immediate value, so the payload is all data.

use rdma_core::{Error, ErrorKind, Result};

const MAGIC: [u8; 4] = *b"RDBS";
const VERSION: u32 = 1;

/// Every stream accepts messages of this length, so writes can be buffered before the peer's hello
/// has given its own limit.
pub(super) const MIN_MESSAGE: usize = 1024;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Kind {
    Hello = 1,
    Data = 2,
    Credit = 3,
    End = 4,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Header {
    pub kind: Kind,
    /// How many more data messages the header's receiver may send.
    pub credits: u16,
}

impl Header {
    pub fn encode(self) -> u32 {
        (self.kind as u32) << 24 | u32::from(self.credits)
    }

    pub fn decode(immediate: Option<u32>) -> Result<Self> {
        let kind = match immediate.map(|value| value >> 24) {
            Some(1) => Kind::Hello,
            Some(2) => Kind::Data,
            Some(3) => Kind::Credit,
            Some(4) => Kind::End,
            _ => return Err(not_a_stream()),
        };
        Ok(Self { kind, credits: immediate.unwrap_or(0) as u16 })
    }
}

pub(super) fn hello(max_message_size: usize) -> [u8; 12] {
    let mut bytes = [0; 12];
    let words = [MAGIC, VERSION.to_be_bytes(), (max_message_size as u32).to_be_bytes()];
    bytes.copy_from_slice(words.as_flattened());
    bytes
}

/// Returns the length of the longest message that the hello's sender accepts.
pub(super) fn parse_hello(bytes: &[u8]) -> Result<usize> {
    let ([MAGIC, version, rest @ ..], _) = bytes.as_chunks() else { return Err(not_a_stream()) };
    let version = u32::from_be_bytes(*version);
    if version != VERSION {
        let message = format!(
            "the peer's byte stream is version {version} and this one is version {VERSION}; \
             upgrade the older end"
        );
        return Err(Error::new(ErrorKind::Protocol, message));
    }
    match rest.first().map(|size| u32::from_be_bytes(*size) as usize) {
        Some(size @ MIN_MESSAGE..) => Ok(size),
        _ => Err(protocol_error("a hello without a usable message size")),
    }
}

pub(super) fn not_a_stream() -> Error {
    let message = "the peer sent a message that is not part of a byte stream; both ends of the \
                   connection must use `ByteStream`";
    Error::new(ErrorKind::Protocol, message)
}

pub(super) fn protocol_error(what: &str) -> Error {
    Error::new(ErrorKind::Protocol, format!("the peer broke the byte stream's rules with {what}"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_encoding_is_fixed() {
        let header = Header { kind: Kind::Data, credits: 0x0102 };
        assert_eq!(header.encode(), 0x0200_0102);
        assert_eq!(Header::decode(Some(0x02ff_0102)).unwrap(), header);
        assert_eq!(hello(0x8000), *b"RDBS\0\0\0\x01\0\0\x80\0");
        assert_eq!(parse_hello(b"RDBS\0\0\0\x01\0\0\x80\0 and more").unwrap(), 0x8000);
    }

    #[test]
    fn a_short_or_small_hello_is_refused() {
        assert!((0..12).all(|len| parse_hello(&hello(4096)[..len]).is_err()));
        assert!(parse_hello(&hello(MIN_MESSAGE - 1)).is_err());
    }
}
