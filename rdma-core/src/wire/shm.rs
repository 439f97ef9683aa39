//! The records that two processes of one host exchange through shared memory.
//!
//! Both ends run on one machine, so all fields are in its byte order. `docs/shared-memory.md`
//! describes the protocol.

use std::num::NonZeroU32;

use zerocopy::{FromBytes, Immutable, IntoBytes};

/// The first message on a link's socket, which carries the memory's descriptor. A version with
/// another layout or other records says something else, and its connections then stay on UDP.
pub const HELLO: &[u8; 8] = b"rdmashm1";

/// The number in the name of the Unix socket at which a completion queue accepts links.
pub type RendezvousId = NonZeroU32;

/// What a record asks or answers. None is zero, which marks the end of a ring's records.
pub mod kind {
    /// Asks to connect a new channel to the queue pair `key`, whose first sequence number is
    /// `immediate`. `remaining` is the number of the sender's queue pair.
    pub const JOIN: u8 = 1;
    /// Agrees. `immediate` is the first sequence number of the queue pair that has asked.
    pub const ACCEPT: u8 = 2;
    /// Refuses a channel, or ends it. `immediate` is the status of the first request that was not
    /// executed, or zero if no request is at fault.
    pub const CLOSE: u8 = 3;
    pub const SEND: u8 = 4;
    pub const WRITE: u8 = 5;
    pub const READ: u8 = 6;
    /// The payload of these two is the operands: what is added or expected, and what is swapped in.
    pub const FETCH_ADD: u8 = 7;
    pub const COMPARE_SWAP: u8 = 8;
    pub const READ_RESPONSE: u8 = 9;
    /// `address` is the value that the operation found.
    pub const ATOMIC_RESPONSE: u8 = 10;
    /// Carries nothing but the two counts.
    pub const ACK: u8 = 11;
    /// The sender has run out of credits, and wants to hear of the next receive.
    pub const BLOCKED: u8 = 12;
    /// A message found no shared receive, so it and all later requests were dropped.
    pub const RESEND: u8 = 13;
    /// These two are for no channel. They tell a busy peer from a stopped one.
    pub const PING: u8 = 14;
    pub const PONG: u8 = 15;
}

/// A request has immediate data.
pub const IMMEDIATE: u8 = 1;
/// This is the first record that answers a `RESEND`.
pub const RESENT: u8 = 1 << 1;
/// In a `JOIN` or an `ACCEPT`: the sender's receives are shared, so it gives no credits.
pub const SHARES_RECEIVES: u8 = 1 << 2;

/// The start of every record. A long message is several records, each with the whole header.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct Header {
    pub kind: u8,
    pub flags: u8,
    /// The length of the payload that follows.
    pub len: u16,
    /// Which connection of the link the record is for. The end that made the link chooses it.
    pub channel: u32,
    pub immediate: u32,
    /// How much of the message is left, counting this record's payload.
    pub remaining: u32,
    /// Where that part of the message lies in the target's memory.
    pub address: u64,
    pub key: u32,
    /// How many of the peer's requests the sender has executed. It wraps.
    pub executed: u16,
    /// How many receives the sender has posted. It wraps.
    pub receives: u16,
}

impl Header {
    pub const LEN: usize = size_of::<Self>();

    #[inline]
    pub fn new(kind: u8, channel: u32) -> Self {
        Self { kind, channel, ..Self::default() }
    }

    #[inline]
    pub fn immediate(&self) -> Option<u32> {
        (self.flags & IMMEDIATE != 0).then_some(self.immediate)
    }

    #[inline]
    pub fn to_words(self) -> [u64; 4] {
        zerocopy::transmute!(self)
    }

    #[inline]
    pub fn from_words(words: [u64; 4]) -> Self {
        zerocopy::transmute!(words)
    }
}
