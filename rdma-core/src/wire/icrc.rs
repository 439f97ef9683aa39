//! The invariant CRC of RoCE v2 (IBTA volume 1, annex A17.3.3).
//!
//! It covers the IP and UDP headers, which a UDP socket neither shows nor lets its user write, so
//! they are reconstructed. The one unknown is the IPv4 identification. An unconnected socket that
//! forbids fragmentation sends 0, counting up within one segmented send. Other senders choose
//! freely, so a receiver solves for it, which leaves 16 of the 32 bits as a check.

use std::net::{IpAddr, SocketAddr};

use crate::address::Gid;

pub const ICRC_LEN: usize = 4;

const UDP_HEADER_LEN: usize = 8;
/// The reflected CRC-32 polynomial. In this form the top bit is the coefficient of x^0.
const POLYNOMIAL: u32 = 0xedb8_8320;

/// The bytes that IP and UDP put before a packet.
pub const fn header_len(address: IpAddr) -> usize {
    UDP_HEADER_LEN + if address.is_ipv4() { 20 } else { 40 }
}

/// Computes ICRCs. It remembers the CRC of the reconstructed headers for the last two ends, with their
/// lengths and identification as zero. The CRC is linear, so tables can add those for each packet.
#[derive(Default)]
pub struct Icrc {
    ends: Option<(SocketAddr, SocketAddr)>,
    is_ipv4: bool,
    headers: u32,
}

impl Icrc {
    /// Prepares for packets from `source` to `destination`.
    #[inline]
    pub fn between(&mut self, source: &SocketAddr, destination: &SocketAddr) -> &Self {
        if !matches!(&self.ends, Some((from, to)) if from == source && to == destination) {
            *self = Self::new(*source, *destination);
        }
        self
    }

    pub fn new(source: SocketAddr, destination: SocketAddr) -> Self {
        // Fields that routers may change count as ones, as do eight bytes in place of a local header.
        let mut head = [0xff; 8 + 40 + UDP_HEADER_LEN];
        let (ip, is_ipv4) = (&mut head[8..], source.is_ipv4() && destination.is_ipv4());
        let udp = match (source.ip(), destination.ip()) {
            (IpAddr::V4(source), IpAddr::V4(destination)) => {
                ip[0] = 0x45;
                ip[2..8].copy_from_slice(&[0, 0, 0, 0, 0x40, 0]); // Don't fragment.
                ip[9] = libc::IPPROTO_UDP as u8;
                ip[12..16].copy_from_slice(&source.octets());
                ip[16..20].copy_from_slice(&destination.octets());
                8 + 20
            }
            (source, destination) => {
                ip[0] = 0x6f;
                ip[4..7].copy_from_slice(&[0, 0, libc::IPPROTO_UDP as u8]);
                ip[8..24].copy_from_slice(&Gid::from(source).octets());
                ip[24..40].copy_from_slice(&Gid::from(destination).octets());
                8 + 40
            }
        };
        head[udp..udp + 2].copy_from_slice(&source.port().to_be_bytes());
        head[udp + 2..udp + 4].copy_from_slice(&destination.port().to_be_bytes());
        head[udp + 4..udp + 6].fill(0);
        let headers = crc32fast::hash(&head[..udp + UDP_HEADER_LEN]);
        Self { ends: Some((source, destination)), is_ipv4, headers }
    }

    /// The ICRC of `packet`, which runs from the BTH to the end of the padding.
    #[inline]
    pub fn compute(&self, ipv4_id: u16, packet: &[u8]) -> u32 {
        self.start(ipv4_id, packet, packet.len())
    }

    /// The CRC of the `head` of a packet of `len` bytes, which includes the BTH. Going on with the
    /// rest as a plain CRC-32 gives the ICRC.
    #[inline]
    pub fn start(&self, ipv4_id: u16, head: &[u8], len: usize) -> u32 {
        let udp_len = (UDP_HEADER_LEN + len + ICRC_LEN) as u16;
        let ip = match self.is_ipv4 {
            true => IPV4_LEN.of(udp_len.wrapping_add(20)) ^ IPV4_ID.of(ipv4_id),
            false => IPV6_LEN.of(udp_len),
        };
        let congestion = head.get(4).map_or(0, |&bits| CONGESTION_BITS[usize::from(!bits)]);
        let crc = self.headers ^ ip ^ UDP_LEN.of(udp_len) ^ congestion;
        let mut hasher = crc32fast::Hasher::new_with_initial(crc);
        hasher.update(head);
        hasher.finalize()
    }

    /// Checks a UDP payload and returns it without its ICRC. `likely_id` is a guess at the IPv4
    /// identification: a wrong one costs time, and does not change the result.
    #[inline]
    pub fn verify<'a>(&self, likely_id: u16, datagram: &'a [u8]) -> Option<&'a [u8]> {
        let (packet, received) = datagram.split_last_chunk::<ICRC_LEN>()?;
        let difference = u32::from_le_bytes(*received) ^ self.compute(likely_id, packet);
        (difference == 0 || (self.is_ipv4 && only_the_id_differs(difference, packet.len())))
            .then_some(packet)
    }
}

/// What the two bytes of a field add to the CRC of the reconstructed headers.
struct Field([[u32; 256]; 2]);

static IPV4_LEN: Field = Field::at(20 - 2 + UDP_HEADER_LEN);
static IPV4_ID: Field = Field::at(20 - 4 + UDP_HEADER_LEN);
static IPV6_LEN: Field = Field::at(40 - 4 + UDP_HEADER_LEN);
static UDP_LEN: Field = Field::at(UDP_HEADER_LEN - 4);
/// The BTH's fifth byte counts as ones. This is what flipping its bits would add, moved back to
/// before the packet, so that the packet can be read as it is.
static CONGESTION_BITS: [u32; 256] = products(BYTES_BACK[2]);

impl Field {
    /// The field starts `distance` bytes before the end of the headers.
    const fn at(distance: usize) -> Self {
        const ONE_BYTE_ON: u32 = 1 << (31 - 8);
        let (mut second, mut bytes) = (ONE_BYTE_ON, 2);
        while bytes < distance {
            (second, bytes) = (multiply(second, ONE_BYTE_ON), bytes + 1);
        }
        Self([products(multiply(second, ONE_BYTE_ON)), products(second)])
    }

    #[inline]
    fn of(&self, value: u16) -> u32 {
        let [first, second] = value.to_be_bytes().map(usize::from);
        self.0[0][first] ^ self.0[1][second]
    }
}

/// Each byte times `factor`.
const fn products(factor: u32) -> [u32; 256] {
    let (mut table, mut byte) = ([0; 256], 0);
    while byte < table.len() {
        table[byte] = multiply(byte as u32, factor);
        byte += 1;
    }
    table
}

/// The CRC is linear, so running `difference` back to IPv4 header bytes 4 to 7 gives the
/// difference in those: the identification, then flags and offset, which must not differ.
fn only_the_id_differs(difference: u32, packet_len: usize) -> bool {
    let distance = 20 - 4 + UDP_HEADER_LEN + packet_len;
    let steps = BYTES_BACK.iter().enumerate().filter(|(bit, _)| distance >> bit & 1 == 1);
    steps.fold(difference, |value, (_, &step)| multiply(value, step)) >> 16 == 0
}

/// Entry n is x^(-8 × 2^n): multiplying by it undoes 2^n bytes.
const BYTES_BACK: [u32; 17] = {
    let mut power = POLYNOMIAL << 1 | 1; // x^-1
    let mut table = [0; 17];
    let mut squarings = 0;
    while squarings < 3 + table.len() {
        if squarings >= 3 {
            table[squarings - 3] = power;
        }
        power = multiply(power, power);
        squarings += 1;
    }
    table
};

const fn multiply(mut left: u32, mut right: u32) -> u32 {
    let mut product = 0;
    while left != 0 {
        product ^= right * (left >> 31);
        left <<= 1;
        right = (right >> 1) ^ (POLYNOMIAL * (right & 1));
    }
    product
}

#[cfg(test)]
mod tests {
    use super::*;

    const PING: &[u8] = b"\x04\x00\xff\xff\x00\x00\x00\x11\x80\x00\x00\x01ping";

    fn ends(ipv6: bool) -> (SocketAddr, SocketAddr) {
        let ends = match ipv6 {
            true => ["[2001:db8::1]:49152", "[2001:db8::2]:4791"],
            false => ["192.0.2.1:49152", "192.0.2.2:4791"],
        };
        ends.map(|end| end.parse().unwrap()).into()
    }

    /// The expected values are Scapy's.
    #[test]
    fn known_packets_get_the_known_crc() {
        for (ipv6, id, expected) in [
            (false, 0, [0x0b, 0x75, 0x26, 0x29]),
            (false, 1, [0xa2, 0x7e, 0xaf, 0x67]),
            (true, 0, [0xff, 0x7a, 0x11, 0xc4]),
        ] {
            let (source, destination) = ends(ipv6);
            assert_eq!(Icrc::new(source, destination).compute(id, PING).to_le_bytes(), expected);
        }
    }

    #[test]
    fn any_identification_passes_and_no_flipped_bit_does() {
        let mut random = fastrand::Rng::with_seed(1);
        for (ipv6, len) in [(false, 16), (false, 1041), (false, 4128), (true, 300)] {
            let (source, destination) = ends(ipv6);
            let mut datagram: Vec<u8> = (0..len).map(|_| random.u8(..)).collect();
            let crc = Icrc::new(source, destination).compute(random.u16(1..), &datagram);
            datagram.extend(crc.to_le_bytes());
            assert_eq!(Icrc::new(source, destination).verify(0, &datagram), Some(&datagram[..len]));
            // Byte 4 holds the congestion bits, which switches may set.
            for bit in (0..datagram.len() * 8).filter(|bit| bit / 8 != 4) {
                datagram[bit / 8] ^= 1 << (bit % 8);
                assert_eq!(Icrc::new(source, destination).verify(0, &datagram), None, "bit {bit}");
                datagram[bit / 8] ^= 1 << (bit % 8);
            }
        }
    }

    #[test]
    fn short_datagrams_are_refused() {
        let (source, destination) = ends(false);
        assert!(
            (0..16).all(|len| Icrc::new(source, destination).verify(0, &PING[..len]).is_none())
        );
    }
}
