//! What two embedded ends may agree to use beyond RoCE v2. `docs/transport.md` has the formats.
//!
//! A request to connect lists its sender's extensions, and the reply those that both ends have. The
//! list travels in the MAD's attribute modifier, which is the options field of enhanced connection
//! establishment (ECE). ECE's vendor id stays zero, so other implementations ignore the field, and
//! it is read only if the sender's GUID is an embedded device's.

use zerocopy::network_endian::U32;
use zerocopy::{FromBytes, Immutable, IntoBytes};

use super::roce::{Aeth, Header, MASK_24, MAX_SOCKET_INDEX, Operation};

/// The upper half of every embedded device's GUID; locally administered.
pub const EMBEDDED_GUID_PREFIX: u32 = 0x0252_4153;

const SOCKET_INDEX_SHIFT: u32 = 14;
const BUFFER_SHIFT: u32 = 20;
const BUFFER_UNIT: usize = 32 * 1024;

bitflags::bitflags! {
    /// Bits that this version does not know are dropped, so a later one can add its own.
    #[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
    pub struct Features: u32 {
        /// The responder reports the packets that it holds beyond a gap, and only those that are
        /// missing are sent again.
        const SELECTIVE_ACK = 1;
        /// Requests say that a process which does not know their queue pair may answer with a reset.
        const RESET = 1 << 1;
        /// No socket reserves the connector's port number. If the listener rejects the number as a
        /// duplicate, the connector tries another.
        const UNRESERVED_PORT = 1 << 2;
        /// Each packet repeats the [socket index](Extensions::socket_index) that its receiver gave.
        const STEERING = 1 << 8;
        /// A request may [carry an acknowledgement](CarriedAck).
        const CARRIED_ACK = 1 << 9;
    }
}

/// What an end says about itself. The default is what a standard peer says: nothing.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Extensions {
    pub features: Features,
    /// The size of the sender's socket receive buffer, in bytes.
    pub receive_buffer: Option<usize>,
    /// Which of the sockets on the sender's UDP port is to get this connection's packets.
    pub socket_index: u8,
}

impl Extensions {
    pub fn parse(word: u32) -> Self {
        let buffer = (word >> BUFFER_SHIFT) as usize * BUFFER_UNIT;
        Self {
            features: Features::from_bits_truncate(word),
            receive_buffer: (buffer > 0).then_some(buffer),
            socket_index: (word >> SOCKET_INDEX_SHIFT) as u8 & MAX_SOCKET_INDEX,
        }
    }

    pub(super) fn word(self) -> u32 {
        let units = self.receive_buffer.map_or(0, |bytes| (bytes / BUFFER_UNIT).max(1));
        (units.min((u32::MAX >> BUFFER_SHIFT) as usize) as u32) << BUFFER_SHIFT
            | u32::from(self.socket_index) << SOCKET_INDEX_SHIFT
            | self.features.bits()
    }
}

/// Consecutive packets that have arrived beyond a gap. A selective acknowledgement's payload is a
/// list of these.
#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable)]
#[repr(transparent)]
pub struct SackBlock(U32);

impl SackBlock {
    /// The most blocks in a packet, which then fits the smallest MTU.
    pub const MAX_PER_PACKET: usize = 64;

    pub fn new(first_psn: u32, count: u8) -> Self {
        Self((u32::from(count) << 24 | first_psn & MASK_24).into())
    }

    /// Yields each block's first sequence number and its number of packets.
    pub fn parse_all(payload: &[u8]) -> impl Iterator<Item = (u32, u8)> {
        let words = payload.as_chunks().0.iter().take(Self::MAX_PER_PACKET);
        words.map(|word| (u32::from_be_bytes(*word) & MASK_24, word[0]))
    }
}

/// An acknowledgement at the end of a SEND or WRITE packet, behind its padding. A reply and the
/// acknowledgement of what it answers are then one datagram, which spares the kernel a segmented send.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct CarriedAck {
    pub psn: u32,
    pub aeth: Aeth,
}

impl CarriedAck {
    pub const LEN: usize = 8;
    /// The packet's opcode has these bits set, which puts it in the range for manufacturers.
    pub const OPCODE_BITS: u8 = 0xe0;

    /// Whether a packet with this standard opcode can carry one.
    #[inline]
    pub fn fits(opcode: u8) -> bool {
        opcode < 12
    }

    /// The header of a packet that says the same. It names no queue pair.
    #[inline]
    pub fn header(self) -> Header {
        Header::new(0, self.psn, Operation::Acknowledge(self.aeth))
    }

    #[inline]
    pub fn emit(self) -> [u8; Self::LEN] {
        (u64::from(self.psn & MASK_24) << 32 | u64::from(self.aeth.word())).to_be_bytes()
    }

    /// Returns a packet's standard opcode, its bytes up to any acknowledgement, and the
    /// acknowledgement.
    #[inline]
    pub fn split(packet: &[u8]) -> Option<(u8, &[u8], Option<Self>)> {
        let opcode = *packet.first()?;
        if !Self::fits(opcode ^ Self::OPCODE_BITS) {
            return Some((opcode, packet, None));
        }
        let (rest, &words) = packet.split_last_chunk()?;
        let words = u64::from_be_bytes(words);
        let ack = Self { psn: (words >> 32) as u32 & MASK_24, aeth: Aeth::parse(words as u32)? };
        Some((opcode ^ Self::OPCODE_BITS, rest, Some(ack)))
    }
}

#[test]
fn unknown_features_are_dropped_and_the_buffer_rounds_down() {
    let own = Extensions {
        features: Features::from_bits_retain(7),
        receive_buffer: Some(425_985),
        socket_index: 33,
    };
    assert_eq!(own.word(), 13 << 20 | 33 << 14 | 7);
    let read = Extensions::parse(own.word() | 1 << 13);
    assert_eq!(read, Extensions { receive_buffer: Some(425_984), ..own });
    assert_eq!(Extensions::parse(0), Extensions::default());
    assert_eq!(Extensions { receive_buffer: Some(usize::MAX), ..own }.word(), 0xfff8_4007);
}
