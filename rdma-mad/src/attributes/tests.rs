use std::fmt::{Debug, Display};

use proptest::prelude::*;
use proptest::test_runner::{Config, RngSeed};
use rdma_core::{Gid, Guid, Lid, Mtu, Path, PortState};

use super::*;
use crate::error::{ErrorKind, Result};
use crate::message::{Destination, Message, Method, Reply, ReplyStatus};

fn hex(text: &str) -> Vec<u8> {
    let digits: String = text.split_whitespace().collect();
    (0..digits.len())
        .step_by(2)
        .map(|at| u8::from_str_radix(&digits[at..at + 2], 16).unwrap())
        .collect()
}

fn gid(text: &str) -> Gid {
    text.parse().unwrap()
}

fn datagram<R: Record>(query: &Query<R>, method: Method) -> Vec<u8> {
    query.to_request(method, 0).unwrap().encode(&Destination::SubnetManager).unwrap()
}

/// Checks a query's bytes and mask, and reads the bytes back.
fn check<R: Record>(query: Query<R>, mask: u64, bytes: &str) -> R {
    let (datagram, mut expected) = (datagram(&query, Method::GET), hex(bytes));
    expected.resize(200, 0);
    assert_eq!(datagram[56..], expected);
    assert_eq!(datagram[48..56], mask.to_be_bytes());
    R::parse(&expected).unwrap()
}

/// The values alone, as `Display` shows them.
fn values(attribute: &impl Attribute) -> String {
    let values: Vec<_> = attribute.fields().iter().map(|(_, value)| format!("{value:?}")).collect();
    values.join(" ")
}

/// An attribute whose byte at each offset is that offset.
fn counting<A: Attribute>() -> A {
    A::parse(&Vec::from_iter(0..=255)).unwrap()
}

fn table<R: Record>(change: impl FnOnce(&mut Vec<u8>), records: &[Vec<u8>]) -> Result<Vec<R>> {
    let from = Lid::new(1).into();
    let request = Message::new(datagram(&Query::<R>::default(), Method::GET_TABLE), from).unwrap();
    let mut bytes = Reply::table(records).encode(&request).unwrap();
    change(&mut bytes);
    Query::parse_table(&Message::new(bytes, from).unwrap())
}

#[test]
fn a_node_is_asked_for_by_component_8_with_its_guid_at_byte_80() {
    let query = NodeRecord::query().port_guid(Guid::new(0x0002_c903_00a1_b2c3));
    let mut expected = [0; 256];
    expected[..4].copy_from_slice(&[1, 3, 2, 1]);
    (expected[17], expected[54]) = (0x11, 1);
    expected[80..88].copy_from_slice(&hex("0002c90300a1b2c3"));
    assert_eq!(datagram(&query, Method::GET), expected);
    assert_eq!(query.to_string(), "NodeRecord with port_guid 0x0002c90300a1b2c3");
}

#[test]
fn node_record() {
    let steps: [fn(Query<NodeRecord>) -> Query<NodeRecord>; 15] = [
        |query| query.lid(Lid::new(0x102)),
        |query| query.reserved(0),
        |query| query.base_version(1),
        |query| query.class_version(3),
        |query| query.node_type(NodeType::SWITCH),
        |query| query.port_count(36),
        |query| query.system_image_guid(Guid::new(0xa1)),
        |query| query.node_guid(Guid::new(0xa2)),
        |query| query.port_guid(Guid::new(0xa3)),
        |query| query.partition_capacity(8),
        |query| query.device_id(0xcb20),
        |query| query.revision(0xa0),
        |query| query.local_port(7),
        |query| query.vendor_id(0x2c9),
        |query| query.description("sw"),
    ];
    for (component, step) in steps.iter().enumerate() {
        assert_eq!(step(NodeRecord::query()).component_mask(), 1 << component);
    }
    let query = steps.iter().fold(NodeRecord::query(), |query, step| step(query));
    let bytes = "0102 0000 01 03 02 24 00000000000000a1 00000000000000a2 00000000000000a3
                 0008 cb20 000000a0 07 0002c9 7377";
    assert_eq!(
        values(&check(query, 0x7fff, bytes)),
        "258 0 \"sw\" 1 3 switch 36 0x00000000000000a1 0x00000000000000a2 0x00000000000000a3 8 \
         0xcb20 0xa0 7 0x2c9"
    );
}

#[test]
fn path_record_and_its_path() {
    let mtu = Mtu::at_most(2048).unwrap();
    let query = PathRecord::query()
        .service_id(0x1122)
        .destination_gid(gid("fe80::2"))
        .source_gid(gid("fe80::1"))
        .destination_lid(Lid::new(6))
        .source_lid(Lid::new(5))
        .raw_traffic(true)
        .flow_label(0xabcde)
        .hop_limit(2)
        .traffic_class(0x20)
        .reversible(true)
        .path_count(3)
        .p_key(0x8001)
        .qos_class(0x123)
        .service_level(4)
        .mtu(Select::Exactly(mtu))
        .rate(Select::GreaterThan(Rate::from_gigabits(100.).unwrap()))
        .packet_lifetime(Select::LessThan(PacketLifetime::from_code(18)))
        .preference(9);
    let bytes = "0000000000001122 fe800000000000000000000000000002 fe800000000000000000000000000001
                 0006 0005 8abcde02 20 83 8001 1234 84 10 52 09";
    let record = check(query, 0x7f_ff7f, bytes);
    assert_eq!(record.packet_lifetime().duration().as_millis(), 1073);
    let expected = Path::new()
        .destination_lid(Lid::new(6))
        .p_key(0x8001)
        .service_level(4)
        .mtu(mtu)
        .rate(16)
        .traffic_class(0x20)
        .flow_label(0xabcde)
        .hop_limit(2);
    assert_eq!(Path::from(record), expected);
}

#[test]
fn multicast_member_record() {
    let query = McMemberRecord::query()
        .group_gid(gid("ff12::1"))
        .port_gid(gid("fe80::1"))
        .q_key(0xb1b)
        .group_lid(Lid::new(0xc001))
        .mtu(Select::Best)
        .traffic_class(1)
        .p_key(0xffff)
        .rate(Select::Exactly(Rate::from_gigabits(10.).unwrap()))
        .packet_lifetime(Select::Exactly(PacketLifetime::from_code(2)))
        .service_level(3)
        .flow_label(0x45678)
        .hop_limit(9)
        .scope(2)
        .join_state(JoinState::FULL_MEMBER | JoinState::SEND_ONLY_NON_MEMBER)
        .proxy_join(true);
    let bytes = "ff120000000000000000000000000001 fe800000000000000000000000000001
                 00000b1b c001 c0 01 ffff 83 82 34567809 25 80";
    assert_eq!(
        values(&check(query, 0x3_ffff, bytes)),
        "ff12::1 fe80::1 0xb1b 49153 None 1 0xffff 10 Gb/s 2 3 284280 9 2 5 true"
    );
}

#[test]
fn service_record() {
    let query = ServiceRecord::query()
        .service_id(7)
        .gid(gid("fe80::1"))
        .p_key(0xffff)
        .lease(60)
        .key([0xee; 16])
        .name("db")
        .data_8([1; 16])
        .data_16([2; 8])
        .data_32([3; 4])
        .data_64([4, 5]);
    assert!(query.to_string().contains("key (hidden), name \"db\""), "{query}");
    let bytes = [
        "0000000000000007 fe800000000000000000000000000001 ffff 0000 0000003c",
        &"ee".repeat(16),
        "6462",
        &"00".repeat(62),
        &"01".repeat(16),
        &"0002".repeat(8),
        &"00000003".repeat(4),
        "0000000000000004 0000000000000005",
    ];
    let record = check(query, (1 << 37) - 1 - (1 << 3), &bytes.concat());
    assert_eq!((record.name().as_bytes(), record.data_64()), (&b"db"[..], [4, 5]));
}

#[test]
fn link_guid_and_port_records() {
    let link =
        LinkRecord::query().from_lid(Lid::new(1)).from_port(2).to_port(3).to_lid(Lid::new(4));
    assert_eq!(values(&check(link, 0xf, "0001 02 03 0004")), "1 2 3 4");

    let guids = GuidInfoRecord::query().lid(Lid::new(2)).block(1).guid(1, Guid::new(0xab));
    let record = check(guids, 0b10_0011, "0002 01 00 00000000 0000000000000000 00000000000000ab");
    assert_eq!(record.guids().map(Guid::get), [0, 0xab, 0, 0, 0, 0, 0, 0]);

    let port = PortInfoRecord::query().end_port_lid(Lid::new(3)).port(1).capability_mask(2);
    let bytes = format!("0003 01 00 {} 00000002 {} 04", "00".repeat(20), "00".repeat(8));
    let record = check(port.state(PortState::ACTIVE), 0x8083, &bytes);
    assert_eq!((record.capability_mask(), record.state()), (2, PortState::ACTIVE));
}

#[test]
fn attributes_read_their_own_bytes() {
    assert_eq!(
        values(&counting::<PortInfo>()),
        "0x0001020304050607 0x08090a0b0c0d0e0f 4113 4627 0x14151617 6169 6683 28 29 30 31 2 0 \
         polling sleep 0 2 2 3 512 4 2 5 38 39 40 2 None 1 10 2 true false true true 11309 11823 \
         12337 50 false 1 19 20 3 5 13879 1 3 0 3750459 0x3c3d 3 14 31"
    );
    assert_eq!(
        values(&counting::<SwitchInfo>()),
        "1 515 1029 1543 8 9 10 1 false 3 3085 3599 false false false true false 4627"
    );
    assert_eq!(
        values(&counting::<PortCounters>()),
        "1 1029 6 7 2057 2571 3085 3599 16 17 1 3 5141 5655 404298267 471670303 539042339 \
         606414375 673786411"
    );
    let extended = counting::<ExtendedPortCounters>();
    assert_eq!(extended.transmit_words(), 0x0809_0a0b_0c0d_0e0f);
    assert_eq!(extended.multicast_receive_packets(), 0x4041_4243_4445_4647);
    let info = counting::<ClassPortInfo>();
    assert_eq!((info.capability_mask(), info.response_time()), (0x0203, 7));
    assert_eq!((info.redirect_queue_pair(), info.trap_q_key()), (0x21_2223, 0x4445_4647));
}

#[test]
fn a_notice_names_its_subject_and_matches_interests() {
    let mut bytes = hex("83 000004 0041 0001 0000 000000000000 fe800000000000000000000000100007");
    bytes.resize(80, 0);
    let notice = Notice::from_bytes(&bytes).unwrap();
    assert_eq!((notice.subject_gid(), notice.subject_lid()), (Some(gid("fe80::10:7")), None));
    let gone = InformInfo::trap(TrapNumber::OUT_OF_SERVICE);
    assert!(InformInfo::all().matches(&notice) && gone.about(gid("fe80::10:7")).matches(&notice));
    assert!(!gone.about(gid("fe80::10:9")).matches(&notice));
    assert!(!InformInfo::trap(TrapNumber::IN_SERVICE).matches(&notice));
    assert_eq!(InformInfo::covering([gone, InformInfo::all()].into_iter()).len(), 1);
}

#[test]
fn a_value_that_does_not_fit_fails_the_query() {
    let mistakes = [
        NodeRecord::query().vendor_id(1 << 24).to_request(Method::GET, 0),
        NodeRecord::query().description([b'x'; 65]).to_request(Method::GET, 0),
        PathRecord::query().service_level(16).to_request(Method::GET, 0),
        PathRecord::query().rate(Select::Exactly(Rate::from_code(64))).to_request(Method::GET, 0),
        GuidInfoRecord::query().guid(8, Guid::new(1)).to_request(Method::GET, 0),
    ];
    assert!(mistakes.into_iter().all(|m| m.unwrap_err().kind() == ErrorKind::InvalidInput));
}

#[test]
fn a_table_is_whole_or_an_error() {
    let nodes = vec![vec![1; 108]; 3];
    assert_eq!(table::<NodeRecord>(|_| {}, &nodes).unwrap().len(), 3);
    assert_eq!(table::<NodeRecord>(|_| {}, &[]).unwrap().len(), 0);
    let damage: [fn(&mut Vec<u8>); 5] = [
        |bytes| bytes.truncate(256),
        |bytes| bytes.truncate(50),
        |bytes| bytes[45] = 0,
        |bytes| bytes[45] = 13,
        |bytes| bytes[26] = 0,
    ];
    for change in damage {
        assert_eq!(table::<NodeRecord>(change, &nodes).unwrap_err().kind(), ErrorKind::Protocol);
    }
}

#[test]
fn a_description_is_escaped_and_ends_at_its_nul() {
    let mut bytes = b"h\xc3\xa9 \"1\"\x1b[2J\n\\\xc2\x9b\xe2\x80\xae\xff\0old".to_vec();
    bytes.resize(64, 0);
    let text = Text::parse(&bytes).unwrap();
    assert_eq!(text.to_string(), r#"hé "1"\u{1b}[2J\n\\\u{9b}\u{202e}\xff"#);
    assert_eq!(Text::parse(&[b'x'; 64]).unwrap().as_bytes().len(), 64);
}

fn survives<A: Attribute + Debug + Display>(bytes: &[u8]) {
    match A::parse(bytes) {
        Ok(value) => {
            let shown = format!("{value:?}{value}");
            assert!(!shown.contains(|c: char| c.is_control() && c != '\n'), "{shown}");
            assert!(value.to_string().lines().count() <= value.fields().len());
        }
        Err(_) => assert!(bytes.len() < A::LEN),
    }
}

proptest! {
    #![proptest_config(Config {
        rng_seed: RngSeed::Fixed(4), failure_persistence: None, ..Config::default()
    })]

    #[test]
    fn any_bytes_make_a_printable_attribute_or_an_error(
        bytes in prop::collection::vec(any::<u8>(), 0..256),
    ) {
        for check in [
            survives::<NodeRecord>, survives::<PathRecord>, survives::<PortInfoRecord>,
            survives::<LinkRecord>, survives::<GuidInfoRecord>, survives::<McMemberRecord>,
            survives::<ServiceRecord>, survives::<ClassPortInfo>, survives::<NodeInfo>,
            survives::<PortInfo>, survives::<SwitchInfo>, survives::<PortCounters>,
            survives::<ExtendedPortCounters>, survives::<Notice>, survives::<Text>,
        ] {
            check(&bytes);
        }
    }

    #[test]
    fn any_datagram_can_be_judged_split_and_answered(
        mut bytes in prop::collection::vec(any::<u8>(), 24..600),
        class in prop::sample::select(vec![1, 3, 4, 9, 0x34, 0x81]),
        stride in 0..30_u8,
    ) {
        bytes[1] = class;
        if let Some(field) = bytes.get_mut(44..46) {
            field.copy_from_slice(&[0, stride]);
        }
        let message = Message::new(bytes, Lid::new(1).into()).unwrap();
        ReplyStatus::of(&message);
        if let Ok(records) = Query::<NodeRecord>::parse_table(&message) {
            prop_assert!(records.len() * NodeRecord::LEN <= message.data().len());
        }
        prop_assert_eq!(Reply::default().encode(&message).unwrap().len(), 256);
    }
}
