//! Values that a release wrote, and that users may have stored, still read in full.
//!
//! The files in `tests/compatibility/fixtures/COMMIT` came from that commit's `Display`, `to_bytes`
//! and serde_json, so never edit them. Today's code must also write the same values in the same
//! way, because a peer that reads them may still run that release.

use std::fmt::{Debug, Display};
use std::str::FromStr;

use rdma_async::{DatagramAddress, Endpoint, Lid, LinkLayer, RemoteRegion};
use serde::Serialize;
use serde::de::DeserializeOwned;

fn fixture(name: &str) -> Vec<u8> {
    let folder = concat!(env!("CARGO_MANIFEST_DIR"), "/compatibility/fixtures/0a88953");
    std::fs::read(format!("{folder}/{name}")).unwrap()
}

/// Parses each line of a fixture, and checks that the value prints as that line again.
fn read_lines<T: FromStr<Err: Debug> + Display>(name: &str) -> Vec<T> {
    let text = String::from_utf8(fixture(name)).unwrap();
    let values: Vec<T> = text.lines().map(|line| line.parse().unwrap()).collect();
    assert_eq!(values.iter().map(T::to_string).collect::<Vec<_>>(), Vec::from_iter(text.lines()));
    values
}

/// Deserialises a fixture, and checks that the values serialise to the same text again. That fixes
/// the order of fields too, on which formats without field names depend.
fn read_json<T: DeserializeOwned + Serialize>(name: &str) -> Vec<T> {
    let text = String::from_utf8(fixture(name)).unwrap();
    let values: Vec<T> = serde_json::from_str(&text).unwrap();
    assert_eq!(serde_json::to_string_pretty(&values).unwrap(), text.trim_end());
    values
}

#[test]
fn endpoints() {
    let endpoints = read_lines::<Endpoint>("endpoints.txt");
    assert_eq!(read_json::<Endpoint>("endpoints.json"), endpoints);
    let fields = |e: &Endpoint| {
        (e.number(), e.first_psn(), e.gid(), e.lid(), e.mtu().bytes(), e.link_layer())
    };
    let gid = |text: &str| text.parse().unwrap();
    assert_eq!(
        endpoints.iter().map(fields).collect::<Vec<_>>(),
        [
            (13_164_134, 7_515_504, gid("127.0.0.1"), None, 4096, LinkLayer::Ethernet),
            (1_590_211, 9_590_193, gid("::1"), None, 4096, LinkLayer::Ethernet),
            (2, 11_902_722, gid("198.51.100.1"), None, 1024, LinkLayer::Ethernet),
            (3, 11_618_370, gid("fe80::200:0:0:2"), Some(Lid::new(7)), 4096, LinkLayer::InfiniBand),
        ]
    );
}

#[test]
fn datagram_addresses() {
    let roce = |ip: &str, number| DatagramAddress::roce(ip.parse().unwrap(), number);
    let expected = [
        roce("192.0.2.1", 17),
        roce("2001:db8::2", 0xff_fffe).with_udp_port(40_000).with_q_key(5),
        DatagramAddress::infiniband(Lid::new(7), 2).with_q_key(0x8001_0000),
    ];
    assert_eq!(read_lines::<DatagramAddress>("datagram-addresses.txt"), expected);
    assert_eq!(read_json::<DatagramAddress>("datagram-addresses.json"), expected);
}

#[test]
fn remote_regions() {
    let expected = [
        RemoteRegion::new(0x7f12_3456_7000, 4096, 0xaabb_ccdd),
        RemoteRegion::new(0xffff_8000_0000_0001, 5 << 30, 1),
    ];
    let bytes = fixture("remote-regions.bin");
    let stored = bytes.chunks(RemoteRegion::ENCODED_LEN);
    let regions: Vec<_> = stored.map(|bytes| RemoteRegion::from_bytes(bytes).unwrap()).collect();
    assert_eq!(regions, expected);
    assert_eq!(expected.map(|region| region.to_bytes()).concat(), bytes);
    assert_eq!(read_json::<RemoteRegion>("remote-regions.json"), expected);
}
