//! The frames of which every message after the hello is made.

use std::time::Duration;

use bytes::{Buf, BufMut};
use rdma_async::{RemoteRegion, Result};

use super::{CallId, violation};

const CALL: u8 = 1;
const REPLY: u8 = 2;
const STATUS: u8 = 3;
const CANCEL: u8 = 4;
const RELEASE: u8 = 5;
const DRAIN: u8 = 6;

/// The flag of a frame that describes its body instead of carrying it.
const REMOTE: u8 = 1;

const HEADER_LEN: usize = 8;
/// The bytes of a call besides its body. No other frame has as many.
pub(crate) const CALL_OVERHEAD: usize = HEADER_LEN + 12;

/// A body, or where the receiver can read it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) enum Payload<B> {
    Inline(B),
    Remote(RemoteRegion),
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) enum Frame<B> {
    Call {
        id: CallId,
        method: u32,
        timeout: Option<Duration>,
        body: Payload<B>,
    },
    /// Each call is answered by exactly one `Reply` or `Status`, even if it was cancelled.
    Reply {
        id: CallId,
        body: Payload<B>,
    },
    Status {
        id: CallId,
        code: u32,
        text: B,
    },
    Cancel {
        id: CallId,
    },
    /// The sender will not read the call's remote body any more.
    Release {
        id: CallId,
    },
    /// The server asks the client to make new calls on another connection.
    Drain,
}

impl<B: AsRef<[u8]>> Payload<B> {
    pub fn is_remote(&self) -> bool {
        matches!(self, Self::Remote(_))
    }

    /// The length of the body itself.
    pub fn body_len(&self) -> usize {
        match self {
            Self::Inline(bytes) => bytes.as_ref().len(),
            Self::Remote(region) => region.len().try_into().unwrap_or(usize::MAX),
        }
    }

    fn encoded_len(&self) -> usize {
        if self.is_remote() { RemoteRegion::ENCODED_LEN } else { self.body_len() }
    }

    fn emit(&self, out: &mut &mut [u8]) {
        match self {
            Self::Inline(bytes) => out.put_slice(bytes.as_ref()),
            Self::Remote(region) => out.put_slice(&region.to_bytes()),
        }
    }
}

impl<'a> Payload<&'a [u8]> {
    fn parse(flags: u8, bytes: &'a [u8]) -> Option<Self> {
        match flags {
            0 => Some(Self::Inline(bytes)),
            REMOTE if bytes.len() == RemoteRegion::ENCODED_LEN => {
                RemoteRegion::from_bytes(bytes).ok().filter(|it| !it.is_empty()).map(Self::Remote)
            }
            _ => None,
        }
    }
}

impl<B: AsRef<[u8]>> Frame<B> {
    pub fn encoded_len(&self) -> usize {
        match self {
            Self::Call { body, .. } => CALL_OVERHEAD + body.encoded_len(),
            Self::Reply { body, .. } => HEADER_LEN + body.encoded_len(),
            Self::Status { text, .. } => HEADER_LEN + 4 + text.as_ref().len(),
            Self::Cancel { .. } | Self::Release { .. } | Self::Drain => HEADER_LEN,
        }
    }

    /// Fills `out`, whose length must be the [`encoded_len`](Self::encoded_len).
    pub fn emit(&self, mut out: &mut [u8]) {
        let (kind, is_remote, id) = match *self {
            Self::Call { id, ref body, .. } => (CALL, body.is_remote(), id),
            Self::Reply { id, ref body } => (REPLY, body.is_remote(), id),
            Self::Status { id, .. } => (STATUS, false, id),
            Self::Cancel { id } => (CANCEL, false, id),
            Self::Release { id } => (RELEASE, false, id),
            Self::Drain => (DRAIN, false, 0),
        };
        let len = out.len() - HEADER_LEN;
        out.put_slice(&[kind, if is_remote { REMOTE } else { 0 }]);
        out.put_u16(id);
        out.put_u32(len as u32);
        match self {
            Self::Call { method, timeout, body, .. } => {
                // Zero means no deadline, and rounding up keeps the server from giving up first.
                let micros = timeout.map_or(0, |it| it.as_nanos().div_ceil(1000).max(1));
                out.put_u32(*method);
                out.put_u64(micros.try_into().unwrap_or(u64::MAX));
                body.emit(&mut out);
            }
            Self::Reply { body, .. } => body.emit(&mut out),
            Self::Status { code, text, .. } => {
                out.put_u32(*code);
                out.put_slice(text.as_ref());
            }
            Self::Cancel { .. } | Self::Release { .. } | Self::Drain => {}
        }
    }
}

impl<'a> Frame<&'a [u8]> {
    /// Takes one frame from the front of `message`.
    pub fn parse(message: &mut &'a [u8]) -> Result<Self> {
        let cut_short = || violation("sent a frame that is longer than its message");
        let mut header = message.split_off(..HEADER_LEN).ok_or_else(cut_short)?;
        let (kind, flags, id) = (header.get_u8(), header.get_u8(), header.get_u16());
        let len = header.get_u32() as usize;
        let rest = message.split_off(..len).ok_or_else(cut_short)?;
        Self::parse_fields(kind, flags, id, rest).ok_or_else(|| {
            violation(format_args!("sent a bad frame: kind {kind}, flags {flags}, length {len}"))
        })
    }

    fn parse_fields(kind: u8, flags: u8, id: CallId, mut rest: &'a [u8]) -> Option<Self> {
        Some(match (kind, flags, rest.len()) {
            (CALL, ..) => {
                let (method, micros) = (rest.try_get_u32().ok()?, rest.try_get_u64().ok()?);
                let timeout = (micros > 0).then(|| Duration::from_micros(micros));
                Self::Call { id, method, timeout, body: Payload::parse(flags, rest)? }
            }
            (REPLY, ..) => Self::Reply { id, body: Payload::parse(flags, rest)? },
            (STATUS, 0, 4..) => Self::Status { id, code: rest.get_u32(), text: rest },
            (CANCEL, 0, 0) => Self::Cancel { id },
            (RELEASE, 0, 0) => Self::Release { id },
            (DRAIN, 0, 0) if id == 0 => Self::Drain,
            _ => return None,
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn samples() -> [(Frame<&'static [u8]>, &'static [u8]); 6] {
        let (timeout, body) = (Some(Duration::from_micros(9)), Payload::Inline(&b"hi"[..]));
        [
            (
                Frame::Call { id: 0x102, method: 7, timeout, body },
                b"\x01\0\x01\x02\0\0\0\x0e\0\0\0\x07\0\0\0\0\0\0\0\x09hi",
            ),
            (
                Frame::Reply { id: 3, body: Payload::Remote(RemoteRegion::new(1, 2, 4)) },
                b"\x02\x01\0\x03\0\0\0\x14\0\0\0\0\0\0\0\x01\0\0\0\0\0\0\0\x02\0\0\0\x04",
            ),
            (Frame::Status { id: 3, code: 5, text: b"no" }, b"\x03\0\0\x03\0\0\0\x06\0\0\0\x05no"),
            (Frame::Cancel { id: 3 }, b"\x04\0\0\x03\0\0\0\0"),
            (Frame::Release { id: 3 }, b"\x05\0\0\x03\0\0\0\0"),
            (Frame::Drain, b"\x06\0\0\0\0\0\0\0"),
        ]
    }

    #[test]
    fn the_encoding_is_fixed() {
        for (frame, mut bytes) in samples() {
            let mut emitted = vec![0; frame.encoded_len()];
            frame.emit(&mut emitted);
            assert_eq!(emitted, bytes);
            assert_eq!((Frame::parse(&mut bytes).unwrap(), bytes.len()), (frame, 0));
        }
    }

    #[test]
    fn a_frame_that_is_cut_short_or_has_unknown_flags_is_refused() {
        for (_, bytes) in samples() {
            assert!((0..bytes.len()).all(|len| Frame::parse(&mut &bytes[..len]).is_err()));
            let flagged = [&[bytes[0], 2], &bytes[2..]].concat();
            assert!(Frame::parse(&mut &*flagged).is_err());
        }
    }

    #[test]
    fn a_deadline_that_has_passed_is_not_sent_as_none() {
        let body = Payload::Inline(&[][..]);
        let mut bytes = [0; CALL_OVERHEAD];
        Frame::Call { id: 0, method: 0, timeout: Some(Duration::ZERO), body }.emit(&mut bytes);
        assert!(matches!(Frame::parse(&mut &bytes[..]), Ok(Frame::Call { timeout: Some(_), .. })));
    }
}
