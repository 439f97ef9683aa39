use std::collections::HashSet;
use std::pin::pin;

use futures::FutureExt;

use super::ethernet::Flow;
use super::*;
use crate::wire::vnic::{self, HEADER_LEN, Header};

const IPV4: u16 = 0x0800;
const IPV6: u16 = 0x86dd;
const ARP: u16 = 0x0806;
const TCP: u8 = 6;
const UDP: u8 = 17;
const KNOWN: &str = "00:11:22:33:44:55";
const UNKNOWN: &str = "00:aa:bb:cc:dd:ee";
const ALL: &str = "ff:ff:ff:ff:ff:ff";

fn lid(value: u32) -> ExtendedLid {
    ExtendedLid::new(value).unwrap()
}

fn table(entries: &[MacEntry]) -> MacTable {
    let mut table = MacTable::new();
    table.set(0, entries).unwrap();
    table
}

fn entry(mac: &str, dlid: u32) -> MacEntry {
    MacEntry::new(mac.parse().unwrap(), lid(dlid))
}

/// The configuration of the worked examples, with a VL of 16 more than each SC.
fn example() -> PortConfig {
    let class = |sc| ServiceClass::new(sc, sc + 16).unwrap();
    let config = PortConfig::new(lid(0x31_2345), 0x123)
        .with_p_key(0x8001)
        .with_mtu(1500)
        .with_default_mask(0x26)
        .with_default_lids(std::array::from_fn(|i| lid(0x100 + i as u32)))
        .with_routing_control(0x0765_4321)
        .with_class(Cast::Unicast, None, class(1))
        .with_class(Cast::Multicast, None, class(2))
        .with_mac_table(table(&[entry(KNOWN, 0xab_cdef)]));
    (0..8).fold(config, |config, p| config.with_class(Cast::Unicast, Some(p), class(8 + p)))
}

/// A buffer of nonzero bytes, with a frame's headers after the space for the packet's header.
fn buffer(to: &str, tcis: &[u16], ether_type: u16, protocol: u8) -> Vec<u8> {
    let mut bytes = vec![0xee; HEADER_LEN];
    bytes.extend(to.parse::<crate::address::Mac>().unwrap().octets());
    bytes.extend([2; 6]);
    bytes.extend(tcis.iter().flat_map(|tci| [[0x81, 0], tci.to_be_bytes()]).flatten());
    bytes.extend(ether_type.to_be_bytes());
    bytes.extend(match ether_type {
        IPV6 => [0x60, 0, 0, 0, 0, 0, protocol, 64, 0, 0],
        _ => [0x45, 0, 0, 0, 0, 0, 0x40, 0, 64, protocol],
    });
    bytes.resize(2048, 0xee);
    bytes
}

fn header(config: &PortConfig, mut buffer: Vec<u8>) -> Option<Header> {
    let metadata = config.encapsulate(&mut buffer, 100);
    let header = vnic::decapsulate(&buffer[..metadata.packet_len()]).ok().map(|packet| packet.0);
    assert_eq!(metadata.flags().contains(PacketFlags::ENCAPSULATION_ERROR), header.is_none());
    header
}

#[test]
fn the_four_worked_examples_match_byte_for_byte() {
    let frames = [
        (buffer(KNOWN, &[], IPV4, TCP), 74, 0x1234_5678),
        (buffer(ALL, &[], ARP, 0), 42, 0),
        (buffer(UNKNOWN, &[0xa064], IPV6, UDP), 1518, 0xdead_beef),
        (buffer("02:00:00:0c:0b:0a", &[], IPV4, UDP), 67, 0xa5),
    ];
    let packets = [
        ("45 23 d1 00 ef cd 1b c8 78 a3 01 80 08 00 00 00 00 00 23 01", 0x45, 104, 0x08, 17),
        ("45 23 b1 00 01 00 20 c2 78 f3 01 80 00 00 00 00 00 00 23 01", 0x43, 88, 0x00, 18),
        ("45 23 11 0c 02 01 d0 ce 78 03 01 80 22 00 00 00 00 00 23 01", 0x41, 1544, 0x22, 29),
        ("45 23 c1 00 0c 0b 1a c6 78 03 01 80 a5 00 00 00 00 00 23 01", 0x44, 96, 0xa5, 17),
    ];
    for ((mut buffer, len, hash), (head, tail, total, entropy, vl)) in
        frames.into_iter().zip(packets)
    {
        let frame = buffer[HEADER_LEN..][..len].to_vec();
        let mut expected: Vec<_> =
            head.split(' ').map(|b| u8::from_str_radix(b, 16).unwrap()).collect();
        expected.extend(&frame);
        expected.resize(total - 1, 0);
        expected.push(tail);
        let metadata =
            example().encapsulate_flow(&mut buffer, len, Flow { hash, ..Flow::of(&frame) });
        assert_eq!(buffer[..metadata.packet_len()], expected);
        assert_eq!((metadata.entropy(), metadata.vl()), (entropy, vl));
        assert!(metadata.flags().is_empty());
    }
}

#[test]
fn the_table_comes_first_and_the_other_rules_do_not_fall_through() {
    let dlid =
        |config: &PortConfig, to| header(config, buffer(to, &[], ARP, 0)).map(|h| h.dlid.get());
    let steered = example().with_mac_table(table(&[
        entry(ALL, 5),
        entry(ALL, 6),
        entry("02:00:00:01:00:00", 0),
        entry("02:00:00:02:00:00", 7).with_source(true),
        entry("02:00:00:03:00:00", 8).with_mask("ff:ff:ff:00:00:00".parse().unwrap()),
    ]));
    assert_eq!(dlid(&steered, ALL), Some(5));
    assert_eq!(dlid(&steered, "02:00:00:01:00:00"), Some(1));
    assert_eq!(dlid(&steered, "02:00:00:02:00:00"), Some(2));
    assert_eq!(dlid(&steered, "02:00:00:03:00:00"), Some(8));
    assert_eq!(dlid(&steered, "02:00:00:04:00:00"), Some(4));
    assert_eq!(dlid(&example(), "02:00:00:00:00:00"), None);
    assert_eq!(dlid(&example().with_multicast_lid(lid(0)), ALL), None);
    assert_eq!(dlid(&example().with_default_mask(0), UNKNOWN), None);
    assert_eq!(dlid(&example().with_default_mask(0x8000), UNKNOWN), Some(0x10f));
}

#[test]
fn routing_control_follows_the_protocol_past_any_tags() {
    let kinds =
        [(ARP, TCP), (IPV4, 1), (IPV4, UDP), (IPV4, TCP), (IPV6, 0), (IPV6, TCP), (IPV6, UDP)];
    for tcis in [&[][..], &[1], &[1, 2]] {
        let rc =
            |(kind, protocol)| header(&example(), buffer(KNOWN, tcis, kind, protocol)).unwrap().rc;
        assert_eq!(kinds.map(rc), [1, 2, 3, 4, 5, 6, 7]);
    }
}

#[test]
fn a_flow_keeps_its_entropy_and_flows_spread_over_the_default_lids() {
    for (kind, ports_at) in [(IPV4, HEADER_LEN + 34), (IPV6, HEADER_LEN + 54)] {
        let of = |port: u8, payload| {
            let mut buffer = buffer(UNKNOWN, &[], kind, TCP);
            (buffer[ports_at + 1], buffer[ports_at + 4], buffer[HEADER_LEN + 19]) =
                (port, payload, payload);
            header(&example(), buffer).unwrap()
        };
        assert!((0..=255).all(|port| of(port, 1) == of(port, 2)));
        let lids: HashSet<_> = (0..=255).map(|port| of(port, 0).dlid.get()).collect();
        assert_eq!(lids, [0x101, 0x102, 0x105].into());
        assert!((0..=255).map(|port| of(port, 0).entropy).collect::<HashSet<_>>().len() > 128);
    }
}

#[test]
fn a_frame_cut_anywhere_is_sent_whole_or_counted() {
    let board = Switchboard::new([example()], 2048).unwrap();
    let mut random = fastrand::Rng::with_seed(78);
    for len in (0..1600).chain([usize::MAX]) {
        let tcis = vec![7; random.usize(..12)];
        let mut buffer = buffer(KNOWN, &tcis, [IPV4, IPV6][len % 2], TCP);
        buffer[HEADER_LEN + 14 + 4 * tcis.len()] = random.u8(..);
        let sent = board.ports()[0].encapsulate(&mut buffer, len, |_| true);
        let arrived =
            sent.map(|sent| board.decapsulate(&buffer[..sent.packet_len()]).unwrap().1.len());
        let expected = match len {
            ..14 => Err(Fault::TxRunt),
            14..=1518 => Ok(len.max(60)),
            _ => Err(Fault::TxOversize),
        };
        assert_eq!(arrived, expected);
    }
    let tx = *board.ports()[0].statistics().tx();
    assert_eq!(tx.sizes(), [61, 63, 128, 256, 512, 495, 86]);
    assert_eq!((tx.packets(), tx.unicast(), tx.errors()), (1601, 1505, 96));
}

fn counted(port: &VirtualPort) -> String {
    let counters = port.statistics().counters().into_iter().filter(|(_, count)| *count > 0);
    counters.map(|(name, count)| format!("{name}={count}")).collect::<Vec<_>>().join(" ")
}

#[test]
fn a_dropped_send_is_measured_at_its_true_length() {
    let send = |config, to, reaches| {
        let port = Switchboard::new([config], 2048).unwrap().ports()[0].clone();
        let _ = port.encapsulate(&mut buffer(to, &[1], ARP, 0), 123, |_| reaches);
        counted(&port)
    };
    let dropped = "tx_packets=1 tx_bytes=127 tx_errors=1 tx_dropped=1 tx_size_65_127=1";
    let idle = example().with_forwarding(false).with_default_mask(0);
    assert_eq!(send(idle, UNKNOWN, true), format!("{dropped} tx_drop_state=1"));
    assert_eq!(
        send(example().with_default_mask(0), UNKNOWN, true),
        format!("{dropped} tx_dlid_zero=1")
    );
    assert_eq!(send(example(), KNOWN, false), format!("{dropped} tx_dlid_unknown=1"));
    let good = "tx_packets=1 tx_bytes=127 tx_mcastbcast=1 tx_vlan=1 tx_size_65_127=1";
    assert_eq!(send(example(), ALL, true), good);
}

#[test]
fn a_packet_goes_to_the_forwarding_port_of_its_switch_and_partition() {
    let limited = PortConfig::new(lid(1), 0).with_p_key(1);
    let idle = PortConfig::default().with_switch_id(5);
    let board = Switchboard::new([PortConfig::default(), limited, idle, example()], 2048).unwrap();
    let port_for = |switch_id, p_key, len| {
        let (header, mut buffer) = (Header { switch_id, p_key, ..Header::default() }, [0; 2048]);
        let len = vnic::encapsulate(&header, &mut buffer, len).unwrap();
        board.decapsulate(&buffer[..len]).map(|(index, _)| index)
    };
    assert_eq!(port_for(0, 0x8001, 60), Some(1));
    assert_eq!(port_for(0x123, 0x0001, 1518), Some(3));
    for (switch_id, p_key, len) in [(9, 0x8001, 60), (0, 1, 60), (5, 1, 60), (0x123, 1, 1519)] {
        assert_eq!(port_for(switch_id, p_key, len), None);
    }
    let dropped = "rx_errors=1 rx_dropped=1";
    let expected = [
        format!("{dropped} rx_bad_veswid=1"),
        format!("{dropped} rx_bad_pkey=1"),
        format!("{dropped} rx_drop_state=1"),
        format!("rx_packets=1 rx_bytes=1523 {dropped} rx_size_1519_max=1 rx_oversize=1"),
    ];
    assert_eq!(board.ports().iter().map(counted).collect::<Vec<_>>(), expected);
}

#[test]
fn the_mtu_leaves_room_for_a_tagged_frame_in_the_carriers_packets() {
    let mtu =
        |config, len| Switchboard::new([config], len).map(|board| board.ports()[0].mtu()).ok();
    let open = || PortConfig::new(lid(1), 0);
    let lens = [104, 256, 1024, 1031, 4096, usize::MAX];
    let expected = [None, Some(213), Some(981), Some(981), Some(4053), Some(16333)];
    assert_eq!(lens.map(|len| mtu(open(), len)), expected);
    assert_eq!(mtu(example(), 4096), Some(1500));
}

#[test]
fn a_bad_configuration_changes_nothing_and_a_good_one_wakes_the_watcher() {
    let board = Switchboard::new([example(), example().with_switch_id(1)], 2048).unwrap();
    let (port, seen) = (&board.ports()[1], board.ports()[1].config());
    let other = || example().with_switch_id(2);
    for (config, words) in [
        (example(), "port 0 is already on switch 291"),
        (other().with_switch_id(4096), "4096"),
        (other().with_mtu(67), "67"),
        (other().with_lid(lid(0xf0_0000)), "0xf00000"),
        (other().with_p_key(0x8000), "0x8000"),
        (other().with_mac(crate::address::Mac::BROADCAST), ALL),
    ] {
        let error = port.configure(|_| Ok(config)).unwrap_err();
        assert!(error.to_string().contains(words), "{error}");
    }
    let mut change = pin!(port.reconfigured(&seen));
    assert!(change.as_mut().now_or_never().is_none());
    port.configure(|_| Ok(other())).unwrap();
    assert_eq!(change.now_or_never().unwrap().switch_id(), 2);
    assert!(Switchboard::new([], 2048).is_err());
    assert!(Switchboard::new(std::iter::repeat(PortConfig::default()), 2048).is_err());
}

#[test]
fn a_lid_is_decimal_or_hex_in_either_case() {
    for text in ["11259375", " 0xabcdef\r\n", "0XABCDEF"] {
        assert_eq!(text.parse::<ExtendedLid>().unwrap().get(), 0xab_cdef);
    }
    for text in ["", "abcdef", "0x1000000", "-1"] {
        assert!(text.parse::<ExtendedLid>().is_err(), "{text}");
    }
}
