//! Reads the fields of an Ethernet frame that decide where it goes.

use crate::address::Mac;

/// The two addresses and the EtherType.
pub(super) const ETHERNET_HEADER_LEN: usize = 14;
/// The bytes by which a frame may exceed the MTU: its header and one VLAN tag.
pub(super) const FRAME_OVERHEAD: usize = ETHERNET_HEADER_LEN + 4;

const TAGS: [u16; 2] = [0x8100, 0x88a8];
/// The most VLAN tags that are skipped in search of an IP header.
const MAX_TAGS: usize = 8;
const IPV4: u16 = 0x0800;
const IPV6: u16 = 0x86dd;
const TCP: u8 = 6;
const UDP: u8 = 17;

/// How a frame is addressed.
#[derive(Clone, Copy)]
pub(super) struct Addressing {
    pub destination: Mac,
    /// The priority in the outer VLAN tag, if there is one.
    pub priority: Option<u8>,
}

impl Addressing {
    #[inline]
    pub fn of(frame: &[u8]) -> Option<Self> {
        let &[a, b, c, d, e, f, .., high, low] = frame.first_chunk::<ETHERNET_HEADER_LEN>()?;
        let is_tagged = TAGS.contains(&u16::from_be_bytes([high, low]));
        let priority = is_tagged.then(|| frame.get(ETHERNET_HEADER_LEN).map_or(0, |tci| tci >> 5));
        Some(Self { destination: Mac::new([a, b, c, d, e, f]), priority })
    }
}

/// The flow that a frame belongs to, by its addresses and ports.
#[derive(Clone, Copy)]
pub(super) struct Flow {
    /// Which nibble of the routing-control word applies.
    pub kind: u8,
    pub hash: u32,
}

impl Flow {
    #[inline]
    pub fn of(frame: &[u8]) -> Self {
        let (kind, addresses, ports) = ip(frame).unwrap_or_else(|| {
            let macs = frame.first_chunk().map_or(0, |macs: &[u8; 12]| word(macs));
            (0, macs, None)
        });
        let ports =
            ports.and_then(<[u8]>::first_chunk).map_or(0, |&ports| u32::from_le_bytes(ports));
        Self { kind, hash: (mix(mix(addresses) ^ u64::from(ports)) >> 32) as u32 }
    }
}

/// For an IP packet, returns its [`Flow::kind`], a hash of its addresses, and its TCP or UDP
/// header. A fragment gives no header, so that all fragments of a packet hash alike.
#[inline]
fn ip(frame: &[u8]) -> Option<(u8, u64, Option<&[u8]>)> {
    let mut types =
        (0..=MAX_TAGS).map_while(|tags| frame.get(12 + 4 * tags..)?.split_first_chunk());
    let (ether_type, packet) =
        types.find(|(kind, _)| !TAGS.contains(&u16::from_be_bytes(**kind)))?;
    match u16::from_be_bytes(*ether_type) {
        IPV4 => {
            let header = packet.first_chunk::<20>()?;
            let kind = match header[9] {
                UDP => 2,
                TCP => 3,
                _ => 1,
            };
            let is_unfragmented = header[6] & 0x3f == 0 && header[7] == 0;
            let ports = packet.get(4 * usize::from(header[0] & 0xf)..);
            Some((kind, word(&header[12..]), ports.filter(|_| is_unfragmented && kind != 1)))
        }
        IPV6 => {
            let (header, ports) = packet.split_first_chunk::<40>()?;
            // In the routing-control word, IPv6 has TCP before UDP, while IPv4 has them the other
            // way round.
            let kind = match header[6] {
                TCP => 5,
                UDP => 6,
                _ => 4,
            };
            Some((kind, word(&header[8..]), (kind != 4).then_some(ports)))
        }
        _ => None,
    }
}

#[inline]
fn word(bytes: &[u8]) -> u64 {
    let fold = |sum: u64, &part| sum.rotate_left(29) ^ u64::from(u32::from_le_bytes(part));
    bytes.as_chunks().0.iter().fold(0, fold)
}

#[inline]
fn mix(value: u64) -> u64 {
    let product = u128::from(value) * 0x9e37_79b9_7f4a_7c15;
    product as u64 ^ (product >> 64) as u64
}
