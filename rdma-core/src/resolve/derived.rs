//! MAC addresses that follow from a GID alone.

use std::net::IpAddr;

use crate::address::{Gid, Mac};

/// The MAC address of a multicast group (RFC 1112, 6.4; RFC 2464, 7) or of the IPv4 broadcast
/// address. Any other GID gives `None`.
pub(super) fn group(gid: Gid) -> Option<Mac> {
    let [.., a, b, c, d] = gid.octets();
    match gid.to_ip() {
        IpAddr::V4(ip) if ip.is_broadcast() => Some(Mac::BROADCAST),
        IpAddr::V4(ip) if ip.is_multicast() => Some(Mac::new([0x01, 0, 0x5e, b & 0x7f, c, d])),
        IpAddr::V6(ip) if ip.is_multicast() => Some(Mac::new([0x33, 0x33, a, b, c, d])),
        _ => None,
    }
}

/// The MAC address and VLAN in a legacy GID: an EUI-64 with the VLAN id in place of `ff:fe`.
pub(super) fn embedded(gid: Gid) -> Option<(Mac, Option<u16>)> {
    let [0xfe, 0x80, 0, 0, 0, 0, 0, 0, a, b, c, high, low, d, e, f] = gid.octets() else {
        return None;
    };
    let vlan_id = Some(u16::from_be_bytes([high, low])).filter(|&id| id < 0x1000);
    Some((Mac::new([a ^ 2, b, c, d, e, f]), vlan_id))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_group_maps_to_its_multicast_address() {
        let mac = |gid: &str| group(gid.parse().unwrap()).map(|mac| mac.to_string());
        assert_eq!(mac("239.129.2.3").unwrap(), "01:00:5e:01:02:03");
        assert_eq!(mac("ff02::1").unwrap(), "33:33:00:00:00:01");
        assert_eq!(mac("ff0e::ffff:239.129.2.3").unwrap(), "33:33:ef:81:02:03");
        assert_eq!(mac("255.255.255.255").unwrap(), "ff:ff:ff:ff:ff:ff");
        assert_eq!((mac("223.0.0.1"), mac("fe80::1")), (None, None));
    }

    #[test]
    fn a_legacy_gid_holds_a_mac_and_perhaps_a_vlan() {
        let read = |gid: &str| embedded(gid.parse().unwrap());
        let mac = "00:11:22:33:44:55".parse().unwrap();
        assert_eq!(read("fe80::211:2200:6433:4455"), Some((mac, Some(100))));
        assert_eq!(read("fe80::211:220f:ff33:4455"), Some((mac, Some(4095))));
        assert_eq!(read("fe80::211:2210:33:4455"), Some((mac, None)));
        assert_eq!(read("fe80::211:22ff:fe33:4455"), Some((mac, None)));
        assert_eq!(read("fd00::211:22ff:fe33:4455"), None);
    }
}
