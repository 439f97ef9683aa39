//! The transport headers of a RoCE v2 packet (IBTA volume 1, 9.2 and 9.3; annex A17).

use std::net::IpAddr;
use std::time::Duration;

use zerocopy::network_endian::{U32, U64};
use zerocopy::{FromBytes, Immutable, IntoBytes};

use super::icrc::{self, ICRC_LEN};
use crate::address::Mtu;
use crate::error::{Error, ErrorKind, Result};

/// The UDP port that standard peers send to.
pub const ROCE_PORT: u16 = crate::address::ROCE_PORT;
/// Sequence and queue pair numbers have 24 bits.
pub const MASK_24: u32 = 0xff_ffff;
/// The queue pair of the general services interface, which takes the connection manager's messages.
pub const GSI: u32 = 1;
/// The length of the base transport header, which starts every packet.
pub const BTH_LEN: usize = 12;
/// The most that headers and the ICRC add to a payload.
pub const MAX_OVERHEAD: usize = BTH_LEN + size_of::<Reth>() + 4 + ICRC_LEN;
/// An extension: the lower six bits of the BTH's ninth byte, which are reserved, name one of the
/// sockets on the receiver's UDP port.
pub const SOCKET_INDEX_OFFSET: usize = 8;
pub const MAX_SOCKET_INDEX: u8 = 0x3f;

const DEFAULT_PKEY: u16 = 0xffff;
const UD_SEND_ONLY: u8 = 0x64;
const UD_SEND_ONLY_WITH_IMMEDIATE: u8 = 0x65;
const CONGESTION_NOTIFICATION: u8 = 0x81;
/// These two are in the range that the standard leaves to manufacturers.
const SELECTIVE_ACKNOWLEDGE: u8 = 0xc0;
const RESET: u8 = 0xc1;
/// In the BTH's ninth byte: the bit that asks for an acknowledgement, and the reserved one after it.
const ACK_REQUEST: u32 = 1 << 31;
const ACCEPTS_RESET: u32 = 1 << 30;

/// The largest path MTU whose packets to `address` fit in `ip_mtu`.
pub fn path_mtu(ip_mtu: usize, address: IpAddr) -> Result<Mtu> {
    let payload = ip_mtu.saturating_sub(icrc::header_len(address) + MAX_OVERHEAD);
    Mtu::at_most(payload).ok_or_else(|| {
        let message = format!("the MTU for {address} is {ip_mtu}, too small for RoCE; raise it");
        Error::new(ErrorKind::Unsupported, message)
    })
}

/// How far sequence number `to` lies after `from`. It is negative if `to` comes before.
#[inline]
pub fn psn_distance(from: u32, to: u32) -> i32 {
    (to.wrapping_sub(from) << 8) as i32 >> 8
}

/// The queue pair that a packet is for. Datagram queue pairs are numbered apart from connected ones.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Destination {
    Connected(u32),
    Datagram(u32),
}

impl Destination {
    /// Reads the destination from a packet that has not been checked yet.
    #[inline]
    pub fn peek(packet: &[u8]) -> Option<Self> {
        let &[opcode, .., high, middle, low] = packet.first_chunk::<8>()?;
        let number = u32::from_be_bytes([0, high, middle, low]);
        Some(match opcode {
            UD_SEND_ONLY | UD_SEND_ONLY_WITH_IMMEDIATE => Self::Datagram(number),
            // A reset names its sender's queue pair, so the connection manager takes it.
            RESET => Self::Datagram(GSI),
            _ => Self::Connected(number),
        })
    }

    /// Reads [`Header::accepts_reset`] from a packet that has not been checked yet.
    pub fn accepts_reset(packet: &[u8]) -> bool {
        packet.get(8).is_some_and(|&byte| u32::from(byte) << 24 & ACCEPTS_RESET != 0)
    }
}

/// Where a packet lies in its message.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Position {
    pub first: bool,
    pub last: bool,
}

/// The RDMA extended transport header.
#[derive(Clone, Copy, Debug, PartialEq, Eq, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct Reth {
    pub address: U64,
    pub key: U32,
    pub len: U32,
}

/// The atomic extended transport header.
#[derive(Clone, Copy, Debug, PartialEq, Eq, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct AtomicEth {
    pub address: U64,
    pub key: U32,
    pub swap_or_add: U64,
    pub compare: U64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Nak(pub u8);

impl Nak {
    pub const SEQUENCE: Self = Self(0);
    pub const INVALID_REQUEST: Self = Self(1);
    pub const ACCESS: Self = Self(2);
}

/// What an acknowledgement says (9.7.5.2).
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Syndrome {
    /// At least `credits` receives are posted. It is `None` if the responder does not say.
    Ack {
        credits: Option<u16>,
    },
    NotReady {
        timer: u8,
    },
    Nak(Nak),
}

/// The ACK extended transport header.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Aeth {
    pub syndrome: Syndrome,
    /// The message sequence number.
    pub msn: u32,
}

/// The value of a 5-bit code in the series 0, 1, 2, 3, 4, 6, 8, 12, 16, ...
fn series(code: u8) -> u32 {
    if code < 2 { code.into() } else { (2 + u32::from(code & 1)) << (code / 2 - 1) }
}

/// Rounds a number of receives down to one that an acknowledgement can carry.
pub fn encodable_credits(count: usize) -> u16 {
    series(credit_code(count.try_into().unwrap_or(u16::MAX))) as u16
}

fn credit_code(count: u16) -> u8 {
    let Some(exponent) = (count / 2).checked_ilog2() else { return count as u8 };
    (2 * exponent as u8 + (count >> exponent) as u8).min(30)
}

/// How long a receiver-not-ready code asks the requester to wait.
pub fn rnr_delay(timer: u8) -> Duration {
    Duration::from_micros(10 * u64::from(series(if timer == 0 { 32 } else { timer })))
}

impl Aeth {
    #[inline]
    pub(super) fn parse(word: u32) -> Option<Self> {
        let value = (word >> 24) as u8 & 0x1f;
        let syndrome = match word >> 29 & 3 {
            0 => Syndrome::Ack { credits: (value < 31).then(|| series(value) as u16) },
            1 => Syndrome::NotReady { timer: value },
            3 => Syndrome::Nak(Nak(value)),
            _ => return None,
        };
        Some(Self { syndrome, msn: word & MASK_24 })
    }

    #[inline]
    pub(super) fn word(self) -> u32 {
        let syndrome = match self.syndrome {
            Syndrome::Ack { credits } => credits.map_or(31, credit_code),
            Syndrome::NotReady { timer } => 0x20 | timer,
            Syndrome::Nak(Nak(code)) => 0x60 | code,
        };
        u32::from(syndrome) << 24 | self.msn & MASK_24
    }
}

/// An opcode with its extended headers.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Operation {
    /// Only a last packet has immediate data.
    Send {
        position: Position,
        immediate: Option<u32>,
    },
    /// Only the first packet has a target.
    Write {
        target: Option<Reth>,
        last: bool,
        immediate: Option<u32>,
    },
    Read(Reth),
    /// The first and the last packet carry an acknowledgement.
    ReadResponse {
        position: Position,
        aeth: Option<Aeth>,
    },
    Acknowledge(Aeth),
    /// An extension: an ACK whose payload lists packets that have arrived beyond a gap.
    SelectiveAcknowledge(Aeth),
    /// An extension: the sender has no such queue pair. The header repeats the destination and the
    /// sequence number of the request that it answers.
    Reset,
    /// The peer has received packets that a switch marked as congested (CNP, annex A17.9.3).
    CongestionNotification,
    /// A compare-and-swap if `swaps` is set, and otherwise a fetch-and-add.
    Atomic {
        swaps: bool,
        operands: AtomicEth,
    },
    AtomicAcknowledge {
        aeth: Aeth,
        original: u64,
    },
    Datagram {
        q_key: u32,
        source: u32,
        immediate: Option<u32>,
    },
    /// A reliable-connected request that is not implemented, which gets a NAK.
    Unsupported(u8),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Header {
    pub destination: u32,
    pub psn: u32,
    pub ack_request: bool,
    /// An extension: the sender understands [`Operation::Reset`].
    pub accepts_reset: bool,
    pub operation: Operation,
}

fn take<T: FromBytes>(bytes: &mut &[u8]) -> Option<T> {
    let (value, rest) = T::read_from_prefix(bytes).ok()?;
    *bytes = rest;
    Some(value)
}

fn take_word(bytes: &mut &[u8]) -> Option<u32> {
    take::<U32>(bytes).map(U32::get)
}

impl Header {
    /// The header of a packet that asks for no acknowledgement.
    #[inline]
    pub fn new(destination: u32, psn: u32, operation: Operation) -> Self {
        Self { destination, psn, ack_request: false, accepts_reset: false, operation }
    }

    #[cfg(any(test, fuzzing))]
    pub fn parse(bytes: &[u8]) -> Option<(Self, &[u8])> {
        Self::parse_as(*bytes.first()?, bytes)
    }

    /// Splits a packet, without its ICRC, into the header and the payload without its padding.
    /// `opcode` stands in for the packet's own, which an extension may have changed.
    #[inline]
    pub fn parse_as(opcode: u8, mut bytes: &[u8]) -> Option<(Self, &[u8])> {
        let [_, flags, pkey_high, pkey_low] = take(&mut bytes)?;
        let (destination, sequence) = (take_word(&mut bytes)?, take_word(&mut bytes)?);
        let version = flags & 0xf;
        if version != 0 || u16::from_be_bytes([pkey_high, pkey_low]) | 0x8000 != DEFAULT_PKEY {
            return None;
        }
        let operation = Operation::parse(opcode, &mut bytes)?;
        let padding = usize::from(flags >> 4 & 3);
        let payload = &bytes[..bytes.len().checked_sub(padding)?];
        let (destination, psn) = (destination & MASK_24, sequence & MASK_24);
        let [ack_request, accepts_reset] =
            [ACK_REQUEST, ACCEPTS_RESET].map(|bit| sequence & bit != 0);
        Some((Self { destination, psn, ack_request, accepts_reset, operation }, payload))
    }

    /// Appends the headers of a packet whose payload will be `payload_len` bytes.
    #[inline]
    pub fn emit(&self, payload_len: usize, bytes: &mut Vec<u8>) {
        // Without path migration, the migration state is always "migrated".
        let flags = 0x40 | (padding(payload_len) as u32) << 4;
        let words = [
            u32::from(self.operation.opcode()) << 24 | flags << 16 | u32::from(DEFAULT_PKEY),
            self.destination & MASK_24,
            (u32::from(self.ack_request) * ACK_REQUEST)
                | (u32::from(self.accepts_reset) * ACCEPTS_RESET)
                | self.psn & MASK_24,
        ];
        bytes.extend_from_slice(words.map(U32::new).as_bytes());
        let (reth, word) = match self.operation {
            Operation::Send { immediate, .. } => (None, immediate),
            Operation::Write { target, immediate, .. } => (target, immediate),
            Operation::Read(source) => (Some(source), None),
            Operation::ReadResponse { aeth, .. } => (None, aeth.map(Aeth::word)),
            Operation::Acknowledge(aeth) | Operation::SelectiveAcknowledge(aeth) => {
                (None, Some(aeth.word()))
            }
            Operation::Atomic { operands, .. } => {
                return bytes.extend_from_slice(operands.as_bytes());
            }
            Operation::AtomicAcknowledge { aeth, original } => {
                bytes.extend_from_slice(&aeth.word().to_be_bytes());
                return bytes.extend_from_slice(&original.to_be_bytes());
            }
            Operation::Datagram { q_key, source, immediate } => {
                bytes.extend_from_slice([q_key, source].map(U32::new).as_bytes());
                (None, immediate)
            }
            Operation::Reset | Operation::CongestionNotification | Operation::Unsupported(_) => {
                (None, None)
            }
        };
        if let Some(reth) = reth {
            bytes.extend_from_slice(reth.as_bytes());
        }
        if let Some(word) = word {
            bytes.extend_from_slice(&word.to_be_bytes());
        }
    }
}

/// Payloads are padded to whole words.
pub fn padding(payload_len: usize) -> usize {
    payload_len.wrapping_neg() % 4
}

impl Operation {
    // Sends start at 0 and writes at 6, each in the order: first, middle, last, last with
    // immediate data, only, only with immediate data.
    const WRITE: u8 = 6;
    const READ: u8 = 12;
    const READ_RESPONSE: u8 = 13;
    const ACKNOWLEDGE: u8 = 17;
    const ATOMIC_ACKNOWLEDGE: u8 = 18;
    const COMPARE_SWAP: u8 = 19;
    const FETCH_ADD: u8 = 20;

    /// Whether this is for a connected queue pair's responder.
    #[inline]
    pub fn is_request(&self) -> bool {
        use Operation::{Atomic, Read, Send, Unsupported, Write};
        matches!(self, Send { .. } | Write { .. } | Read(_) | Atomic { .. } | Unsupported(_))
    }

    #[inline]
    fn parse(opcode: u8, bytes: &mut &[u8]) -> Option<Self> {
        Some(match opcode {
            ..Self::READ => {
                let (write, step) = (opcode >= Self::WRITE, opcode % Self::WRITE);
                let position = Position { first: step == 0 || step >= 4, last: step >= 2 };
                let target = if write && position.first { Some(take(bytes)?) } else { None };
                let immediate = if matches!(step, 3 | 5) { Some(take_word(bytes)?) } else { None };
                match write {
                    true => Self::Write { target, last: position.last, immediate },
                    false => Self::Send { position, immediate },
                }
            }
            Self::READ => Self::Read(take(bytes)?),
            Self::READ_RESPONSE..Self::ACKNOWLEDGE => {
                let step = opcode - Self::READ_RESPONSE;
                let position = Position { first: matches!(step, 0 | 3), last: step >= 2 };
                let aeth = if step == 1 { None } else { Some(Aeth::parse(take_word(bytes)?)?) };
                Self::ReadResponse { position, aeth }
            }
            Self::ACKNOWLEDGE => Self::Acknowledge(Aeth::parse(take_word(bytes)?)?),
            Self::ATOMIC_ACKNOWLEDGE => Self::AtomicAcknowledge {
                aeth: Aeth::parse(take_word(bytes)?)?,
                original: take::<U64>(bytes)?.get(),
            },
            Self::COMPARE_SWAP | Self::FETCH_ADD => {
                Self::Atomic { swaps: opcode == Self::COMPARE_SWAP, operands: take(bytes)? }
            }
            SELECTIVE_ACKNOWLEDGE => Self::SelectiveAcknowledge(Aeth::parse(take_word(bytes)?)?),
            RESET => Self::Reset,
            CONGESTION_NOTIFICATION => Self::CongestionNotification,
            0x15..0x20 => Self::Unsupported(opcode),
            UD_SEND_ONLY | UD_SEND_ONLY_WITH_IMMEDIATE => Self::Datagram {
                q_key: take_word(bytes)?,
                source: take_word(bytes)? & MASK_24,
                immediate: if opcode == UD_SEND_ONLY { None } else { Some(take_word(bytes)?) },
            },
            _ => return None,
        })
    }

    #[inline]
    fn opcode(&self) -> u8 {
        let step = |first, last, immediate: Option<u32>| match (first, last) {
            (true, false) => 0,
            (false, false) => 1,
            (false, true) => 2 + u8::from(immediate.is_some()),
            (true, true) => 4 + u8::from(immediate.is_some()),
        };
        match *self {
            Self::Send { position, immediate } => step(position.first, position.last, immediate),
            Self::Write { target, last, immediate } => {
                Self::WRITE + step(target.is_some(), last, immediate)
            }
            Self::Read(_) => Self::READ,
            Self::ReadResponse { position, .. } => {
                Self::READ_RESPONSE + step(position.first, position.last, None).min(3)
            }
            Self::Acknowledge(_) => Self::ACKNOWLEDGE,
            Self::Atomic { swaps: true, .. } => Self::COMPARE_SWAP,
            Self::Atomic { swaps: false, .. } => Self::FETCH_ADD,
            Self::AtomicAcknowledge { .. } => Self::ATOMIC_ACKNOWLEDGE,
            Self::Datagram { immediate: None, .. } => UD_SEND_ONLY,
            Self::Datagram { .. } => UD_SEND_ONLY_WITH_IMMEDIATE,
            Self::SelectiveAcknowledge(_) => SELECTIVE_ACKNOWLEDGE,
            Self::Reset => RESET,
            Self::CongestionNotification => CONGESTION_NOTIFICATION,
            Self::Unsupported(opcode) => opcode,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_write_with_immediate_data_has_the_standard_layout() {
        let packet = [
            &[0x0b, 0x70, 0xff, 0xff, 0, 0, 0, 0x11, 0x80, 0x12, 0x34, 0x56][..],
            &[1, 2, 3, 4, 5, 6, 7, 8, 0xa, 0xb, 0xc, 0xd, 0, 0, 0, 1],
            &[0xde, 0xad, 0xbe, 0xef],
            b"x\0\0\0",
        ]
        .concat();
        let target =
            Reth { address: 0x0102_0304_0506_0708.into(), key: 0x0a0b_0c0d.into(), len: 1.into() };
        let operation =
            Operation::Write { target: Some(target), last: true, immediate: Some(0xdead_beef) };
        let header = Header { ack_request: true, ..Header::new(0x11, 0x12_3456, operation) };
        assert_eq!(Header::parse(&packet), Some((header, &b"x"[..])));
        let mut emitted = Vec::new();
        header.emit(1, &mut emitted);
        assert_eq!(emitted, packet[..32]);
    }

    #[test]
    fn every_opcode_that_parses_is_emitted_the_same() {
        let mut parsed = 0;
        for opcode in 0..=u8::MAX {
            let packet =
                [&[opcode, 0x40, 0xff, 0xff, 0, 0, 0, 9, 0, 0, 0, 7][..], &[0; 28]].concat();
            let Some((header, payload)) = Header::parse(&packet) else { continue };
            let mut emitted = Vec::new();
            header.emit(payload.len(), &mut emitted);
            assert_eq!([&emitted, payload].concat(), packet, "opcode {opcode}");
            assert!((0..emitted.len()).all(|len| Header::parse(&packet[..len]).is_none()));
            let expected = match header.operation {
                Operation::Datagram { .. } => Destination::Datagram(9),
                Operation::Reset => Destination::Datagram(GSI),
                _ => Destination::Connected(9),
            };
            assert_eq!(Destination::peek(&packet), Some(expected));
            parsed += 1;
        }
        assert_eq!(parsed, 37);
    }

    #[test]
    fn another_version_or_partition_is_not_ours() {
        let packet = |flags, pkey| [4, flags, pkey, 0xff, 0, 0, 0, 9, 0, 0, 0, 7];
        assert!(Header::parse(&packet(0, 0x7f)).is_some());
        assert!(Header::parse(&packet(1, 0xff)).is_none());
        assert!(Header::parse(&packet(0, 0x80)).is_none());
        assert!(Header::parse(&packet(0x10, 0xff)).is_none(), "padding without a payload");
    }

    #[test]
    fn credits_round_down_and_timers_follow_the_table() {
        for (count, stated) in [(0, 0), (1, 1), (3, 3), (5, 4), (7, 6), (100, 96), (1 << 20, 32768)]
        {
            assert_eq!(encodable_credits(count), stated);
        }
        for (code, micros) in [(0, 655_360), (1, 10), (10, 320), (15, 1920), (31, 491_520)] {
            assert_eq!(rnr_delay(code), Duration::from_micros(micros));
        }
    }
}
