//! The 40 bytes before each received datagram: a global route header, or on RoCE v2 the IP header
//! (IBTA volume 1, A17.4.5.2).

use std::net::Ipv4Addr;

use crate::address::Gid;

pub const GRH_LEN: usize = 40;

/// The GID that the datagram came from.
pub fn source(header: &[u8; GRH_LEN]) -> Option<Gid> {
    // An IPv4 header fills the second half, and the first is then undefined.
    let ipv4 = &header[20..];
    let sum: u32 = ipv4.as_chunks().0.iter().map(|&word| u32::from(u16::from_be_bytes(word))).sum();
    let is_ipv6 = header[0] >> 4 == 6;
    if ipv4[0] == 0x45 && (!is_ipv6 || sum.is_multiple_of(0xffff)) {
        return Some(std::net::IpAddr::from(Ipv4Addr::from(*ipv4[12..].first_chunk()?)).into());
    }
    header[8..].first_chunk().filter(|_| is_ipv6).map(|&gid| Gid::new(gid))
}

/// A header that names only its source.
pub fn from_source(source: Gid) -> [u8; GRH_LEN] {
    let mut header = [0; GRH_LEN];
    header[0] = 6 << 4;
    header[8..24].copy_from_slice(&source.octets());
    header
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_source_is_found_in_either_form() {
        let ipv4 = [0x45, 0, 0, 0x73, 0, 0, 0x40, 0, 0x40, 0x11, 0xb8, 0x61];
        let ipv4 = [&ipv4[..], &[192, 168, 0, 1, 192, 168, 0, 199]].concat();
        for undefined in [0, 0x60, 0xff] {
            let header = [&[undefined; 20][..], &ipv4].concat().try_into().unwrap();
            assert_eq!(source(&header), "192.168.0.1".parse().ok());
        }
        // The second of these has the first byte of an IPv4 header in its place.
        for gid in ["fd00::1", "::ffff:69.0.0.1"].map(|text| text.parse().unwrap()) {
            assert_eq!(source(&from_source(gid)), Some(gid));
        }
        assert_eq!(source(&[0; GRH_LEN]), None);
    }
}
