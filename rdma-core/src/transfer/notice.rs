//! The message that tells a target of a finished transfer, and how its repeats are recognised.
//!
//! A notice is one SEND with the immediate value [`IMMEDIATE`]. If its connection fails, the sender
//! cannot know whether it arrived, so a resumed transfer sends it again with the same id.

use std::collections::{HashSet, VecDeque};
use std::time::{Duration, Instant};

use zerocopy::network_endian::{U32, U64};
use zerocopy::{FromBytes, Immutable, IntoBytes};

use crate::buffer::Buffer;
use crate::error::{Error, ErrorKind, Result};
use crate::host;
use crate::work::{Completion, Request};

/// "RDNT" in ASCII.
const IMMEDIATE: u32 = 0x5244_4e54;
const MAGIC: [u8; 4] = *b"NOT1";
pub(super) const MAX_PAYLOAD: usize = 240;
pub(super) const MAX_LEN: usize = size_of::<Header>() + MAX_PAYLOAD;

#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct Header {
    magic: [u8; 4],
    /// Zero the first time. In a repeat, the milliseconds since then, plus one.
    age: U32,
    id: U64,
}

/// A notice that the target may not have yet.
#[derive(Clone, Debug)]
pub(super) struct Notice {
    pub payload: Vec<u8>,
    /// The id and the time of the first attempt, once there has been one.
    first_attempt: Option<(u64, Instant)>,
}

impl Notice {
    pub fn new(payload: &[u8]) -> Self {
        Self { payload: payload.to_vec(), first_attempt: None }
    }

    /// Fills `buffer`, which holds [`MAX_LEN`] bytes, for one attempt at sending the notice.
    pub fn request(&mut self, mut buffer: Buffer, now: Instant) -> Result<Request> {
        let (id, age) = match self.first_attempt {
            Some((id, then)) => {
                (id, u32::try_from((now - then).as_millis() + 1).unwrap_or(u32::MAX))
            }
            None => (self.first_attempt.insert((host::random()?, now)).0, 0),
        };
        let header = Header { magic: MAGIC, age: age.into(), id: id.into() };
        buffer.copy_from(&[header.as_bytes(), &self.payload].concat())?;
        Ok(Request::send(buffer).with_immediate(IMMEDIATE))
    }
}

/// Picks the [notices](crate::Transfer::with_notice) of transfers out of a target's receives, and
/// lets each through once. Use one filter for all connections that a peer may resume on.
///
/// On tokio, rdma-async's `WriteCounter` does this for you.
///
/// It remembers the latest 262,144 notices, in about 10 MB.
#[derive(Debug, Default)]
pub struct NoticeFilter {
    seen: HashSet<u64>,
    /// The same ids in order of arrival, with its time.
    history: VecDeque<(u64, Instant)>,
    /// When the latest notice that has been forgotten arrived.
    forgotten: Option<Instant>,
}

impl NoticeFilter {
    const REMEMBERED: usize = if cfg!(test) { 4 } else { 1 << 18 };

    /// A filter that has seen no notice.
    pub fn new() -> Self {
        Self::default()
    }

    /// Whether `received` is a notice, and not an ordinary message or write.
    pub fn is_notice(received: &Completion) -> bool {
        parse(received).is_some()
    }

    /// Returns the payload of `received` if it is a notice that has not been seen before.
    ///
    /// # Errors
    ///
    /// `Protocol` for a repeat that is so old that its original may have been forgotten. Whether
    /// that arrived can then not be told.
    pub fn accept<'a>(&mut self, received: &'a Completion) -> Result<Option<&'a [u8]>> {
        let Some((header, payload)) = parse(received) else { return Ok(None) };
        Ok(self.is_new(&header, Instant::now())?.then_some(payload))
    }

    fn is_new(&mut self, header: &Header, now: Instant) -> Result<bool> {
        let (id, age) = (header.id.get(), Duration::from_millis(header.age.get().into()));
        if self.seen.contains(&id) {
            return Ok(false);
        }
        if !age.is_zero() && self.forgotten.is_some_and(|then| now - then <= age) {
            let message = format!(
                "a transfer was resumed after more than {} other notices, so whether its own has \
                 arrived is no longer known",
                Self::REMEMBERED
            );
            return Err(Error::new(ErrorKind::Protocol, message));
        }
        if self.history.len() == Self::REMEMBERED
            && let Some((oldest, arrival)) = self.history.pop_front()
        {
            self.seen.remove(&oldest);
            self.forgotten = Some(arrival);
        }
        self.seen.insert(id);
        self.history.push_back((id, now));
        Ok(true)
    }
}

fn parse(received: &Completion) -> Option<(Header, &[u8])> {
    received.immediate().filter(|&value| value == IMMEDIATE)?;
    let (header, payload) =
        Header::read_from_prefix(received.requests()[0].buffers().first()?).ok()?;
    (header.magic == MAGIC && payload.len() <= MAX_PAYLOAD).then_some((header, payload))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_repeat_is_dropped_while_it_is_remembered_and_refused_once_it_may_not_be() {
        let (mut filter, start) = (NoticeFilter::new(), Instant::now());
        let mut arrive = |id: u64, age: u32, millis| {
            let header = Header { magic: MAGIC, age: age.into(), id: id.into() };
            filter.is_new(&header, start + Duration::from_millis(millis)).ok()
        };
        assert_eq!((arrive(1, 0, 0), arrive(1, 6, 5)), (Some(true), Some(false)));
        // The first attempt of this one was lost, and one that was delayed is a repeat too.
        assert_eq!((arrive(2, 8, 10), arrive(2, 0, 11)), (Some(true), Some(false)));
        assert!((3..=5).all(|id| arrive(id, 0, 20) == Some(true)));
        assert_eq!((arrive(1, 31, 30), arrive(6, 11, 30)), (None, Some(true)));
    }
}
