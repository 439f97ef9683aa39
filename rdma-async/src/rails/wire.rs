//! What the two ends of a rail say to each other. The manual has the formats.

use std::net::{IpAddr, Ipv6Addr, SocketAddr};

use zerocopy::network_endian::{U16, U32, U64};
use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout};

use super::MAX_RAILS;

/// The name of the protocol, and its version.
pub(super) const MAGIC: [u8; 5] = *b"RAIL\x01";
/// The longest message of the user's. With its header it fits in a receive of [`RECEIVE_LEN`].
pub(super) const MAX_MESSAGE: usize = 8000;
pub(super) const RECEIVE_LEN: usize = 8 << 10;

/// What a client shows to join a peer. It is drawn at random for each peer.
pub(super) type Secret = [u8; 16];

/// The private data of a request.
#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub(super) struct Hello {
    pub magic: [u8; 5],
    pub rail: u8,
    pub secret: Secret,
    /// The id of this one connection of the rail.
    pub connection: U64,
    /// The id of the listener that has accepted a rail of this peer, or zero if none has.
    pub listener: U64,
}

impl Hello {
    /// Whether the request is for a rail at all, in whichever version.
    pub fn is_for_a_rail(private_data: &[u8]) -> bool {
        private_data.starts_with(&MAGIC[..4])
    }

    pub fn parse(private_data: &[u8]) -> Option<Self> {
        let (hello, _) = Self::read_from_prefix(private_data).ok()?;
        (hello.magic == MAGIC && usize::from(hello.rail) < MAX_RAILS).then_some(hello)
    }
}

/// The private data of an acceptance.
#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub(super) struct Welcome {
    pub magic: [u8; 5],
    pub listener: U64,
}

impl Welcome {
    pub fn parse(private_data: &[u8]) -> Option<u64> {
        let (welcome, _) = Self::read_from_prefix(private_data).ok()?;
        (welcome.magic == MAGIC).then_some(welcome.listener.get())
    }
}

/// The private data of a rejection is [`MAGIC`] and one of these.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Refusal {
    NotUnderstood = 1,
    OtherListener = 2,
    UnknownPeer = 3,
    NotAccepting = 4,
    /// The backlog is full, so the client should try again.
    Busy = 5,
}

impl Refusal {
    pub fn to_bytes(self) -> Vec<u8> {
        [&MAGIC[..], &[self as u8]].concat()
    }

    pub fn parse(private_data: &[u8]) -> Option<Self> {
        use Refusal::*;
        let all = [NotUnderstood, OtherListener, UnknownPeer, NotAccepting, Busy];
        all.into_iter().find(|refusal| private_data.starts_with(&refusal.to_bytes()))
    }
}

/// One SEND on a rail: a byte for its kind, a number, and for some kinds more.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) enum Message {
    /// The sender knows this connection, and so can end it when it is asked to. `is_home` says that
    /// `domain` is the one in which the sender's plain remote regions work.
    Ready {
        domain: u64,
        is_home: bool,
        addresses: Vec<SocketAddr>,
    },
    /// A message of the user's.
    Data {
        sequence: u64,
        bytes: Vec<u8>,
    },
    /// How many of those the user has taken in all.
    Taken(u64),
    /// The sender has ended the connection with this id, and asks the receiver to do the same.
    End(u64),
    Ended(u64),
    /// Asks for this connection's key to the grant with this id.
    AskKey(u64),
    Key {
        grant: u64,
        key: Option<u32>,
    },
    /// The sender has closed the peer.
    Goodbye,
}

#[derive(FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
struct Address {
    ip: [u8; 16],
    port: U16,
}

impl From<&SocketAddr> for Address {
    fn from(address: &SocketAddr) -> Self {
        let ip = match address.ip() {
            IpAddr::V4(ip) => ip.to_ipv6_mapped(),
            IpAddr::V6(ip) => ip,
        };
        Self { ip: ip.octets(), port: address.port().into() }
    }
}

impl From<&Address> for SocketAddr {
    fn from(address: &Address) -> Self {
        Self::new(Ipv6Addr::from(address.ip).to_canonical(), address.port.get())
    }
}

impl Message {
    pub fn to_bytes(&self) -> Vec<u8> {
        let encode =
            |kind, number: &u64, rest: &[u8]| [&[kind], &number.to_be_bytes()[..], rest].concat();
        match self {
            Self::Ready { domain, is_home, addresses } => {
                let addresses = Vec::from_iter(addresses.iter().map(Address::from));
                encode(1, domain, &[&[u8::from(*is_home)], addresses.as_bytes()].concat())
            }
            Self::Data { sequence, bytes } => encode(2, sequence, bytes),
            Self::Taken(count) => encode(3, count, &[]),
            Self::End(id) => encode(4, id, &[]),
            Self::Ended(id) => encode(5, id, &[]),
            Self::AskKey(grant) => encode(6, grant, &[]),
            Self::Key { grant, key: Some(key) } => encode(7, grant, &key.to_be_bytes()),
            Self::Key { grant, key: None } => encode(7, grant, &[]),
            Self::Goodbye => encode(8, &0, &[]),
        }
    }

    pub fn parse(bytes: &[u8]) -> Option<Self> {
        let (kind, rest) = bytes.split_first()?;
        let (number, rest) = U64::read_from_prefix(rest).ok()?;
        let number = number.get();
        Some(match (kind, rest) {
            (1, [is_home @ (0 | 1), addresses @ ..]) => {
                let addresses = <[Address]>::ref_from_bytes(addresses).ok()?;
                let addresses = (addresses.len() <= MAX_RAILS).then_some(addresses)?;
                let addresses = addresses.iter().map(SocketAddr::from).collect();
                Self::Ready { domain: number, is_home: *is_home == 1, addresses }
            }
            (2, bytes) if bytes.len() <= MAX_MESSAGE => {
                Self::Data { sequence: number, bytes: bytes.to_vec() }
            }
            (3, []) => Self::Taken(number),
            (4, []) => Self::End(number),
            (5, []) => Self::Ended(number),
            (6, []) => Self::AskKey(number),
            (7, []) => Self::Key { grant: number, key: None },
            (7, key) => {
                Self::Key { grant: number, key: Some(U32::read_from_bytes(key).ok()?.get()) }
            }
            (8, []) if number == 0 => Self::Goodbye,
            _ => return None,
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn whatever_parses_encodes_to_the_same_bytes_and_every_kind_does() {
        let (mut random, mut kinds) = (fastrand::Rng::with_seed(1), [false; 9]);
        for _ in 0..20_000 {
            let len = random.choice([0, 5, 9, 10, 13, 28, 46, 50]).unwrap();
            let (kind, limit) = (random.u8(..10), random.choice([0, 1, 255]).unwrap());
            let rest = (1..len).map(|_| random.u8(..=limit));
            let bytes = Vec::from_iter([kind].into_iter().chain(rest).take(len));
            if let Some(message) = Message::parse(&bytes) {
                assert_eq!(message.to_bytes(), bytes);
                kinds[usize::from(kind)] = true;
            }
        }
        assert_eq!(kinds[1..], [true; 8]);
    }

    #[test]
    fn the_encoding_is_fixed() {
        let addresses = vec![SocketAddr::from(([10, 0, 0, 1], 0x1d2f))];
        let ready = Message::Ready { domain: 7, is_home: true, addresses }.to_bytes();
        assert_eq!(ready[..10], [1, 0, 0, 0, 0, 0, 0, 0, 7, 1]);
        assert_eq!(ready[20..], [0xff, 0xff, 10, 0, 0, 1, 0x1d, 0x2f]);
        assert_eq!((size_of::<Hello>(), size_of::<Welcome>()), (38, 13));
    }
}
