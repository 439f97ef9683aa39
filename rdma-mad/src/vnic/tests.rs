//! Requests are built and replies read by byte offset, so that the structs are checked too.

use rdma_core::Mac;
use rdma_core::vnic::{Cast, Fault, PortConfig, Switchboard};
use rdma_core::wire::vnic::{self as wire, HEADER_LEN};

use super::*;

const GET: u8 = 1;
const SET: u8 = 2;

fn datagram(method: u8, attribute: u16, port: u8, data: &[u8]) -> Vec<u8> {
    let mut bytes = vec![0x80, 0x34, 0x80, method, 0, 0, 0, 0, 1, 2, 3, 4, 5, 6, 7, 8];
    bytes.extend(attribute.to_be_bytes());
    bytes.extend([0, 0, 0, 0, 0, port]);
    bytes.resize(38, 0);
    bytes.extend([0x06, 0x6a]);
    [&bytes, data].concat()
}

fn with(len: usize, fields: &[(usize, &[u8])]) -> Vec<u8> {
    let mut bytes = vec![0; len];
    for &(at, field) in fields {
        bytes[at..][..field.len()].copy_from_slice(field);
    }
    bytes
}

/// Port 0 forwards on switch 9, and port 1 waits for a manager.
struct Rig(Switchboard, EthernetAgent);

impl Rig {
    fn new() -> Self {
        let configs = [PortConfig::new("1".parse().unwrap(), 9), PortConfig::default()];
        let board = Switchboard::new(configs, 4096).unwrap();
        Self(board.clone(), EthernetAgent::new(&board))
    }

    fn call(&mut self, method: u8, attribute: u16, port: u8, data: &[u8]) -> Result<Vec<u8>, u16> {
        let request = datagram(method, attribute, port, data);
        let reply = self.1.answer_datagram(&request, 4096).unwrap();
        assert_eq!((&reply[..3], reply[3], &reply[6..40]), (&request[..3], 0x81, &request[6..40]));
        match u16::from_be_bytes([reply[4], reply[5]]) {
            0 => Ok(reply[40..].to_vec()),
            status => Err(status),
        }
    }

    /// The header that a frame with priority 5 gets from port 1.
    fn header_for(&self, mac: [u8; 6]) -> Result<wire::Header, Fault> {
        let mut buffer = with(200, &[(HEADER_LEN, &mac), (HEADER_LEN + 12, &[0x81, 0, 0xa0, 0])]);
        let sent = self.0.ports()[1].encapsulate(&mut buffer, 100, |_| true)?;
        Ok(wire::decapsulate(&buffer[..sent.packet_len()]).unwrap().0)
    }
}

const STATION: [u8; 6] = [0, 0x11, 0x22, 0x33, 0x44, 0x55];
/// The values of the fields that Set ignores, for a port whose link is up and that drops
/// everything.
const FIXED: [(usize, &[u8]); 2] = [(156, &[1]), (167, &[1, 8, 0, 1, 0])];

fn initial() -> Vec<u8> {
    with(280, &[FIXED[0], FIXED[1], (148, &[0x05, 0xdc]), (166, &[1])])
}

fn configured() -> Vec<u8> {
    let classes: Vec<_> = (0..32).chain([1, 2, 3, 4]).collect();
    let switch: [(usize, &[u8]); 6] = [
        (0, &[0, 5, 0x01, 0x23, 0xaa]),
        (10, &[0, 4, 0xbb, 0, 0x80, 0x01]),
        (20, &[0, 0xf0, 0, 2]),
        (32, &[0, 0, 1, 2]),
        (88, &[0, 0, 0, 6, 0xcc]),
        (148, &[0x23, 0x28, 0, 0, 0, 0, 0, 77]),
    ];
    let port: [(usize, &[u8]); 4] = [
        (160, &[2, 0, 0, 0, 0, 7, 3, 3]),
        (180, &[0, 0x31, 0x23, 0x45]),
        (184, &classes),
        (279, &[0xdd]),
    ];
    with(280, &[&FIXED[..], &switch, &port].concat())
}

#[test]
fn a_set_configures_the_port_and_a_delete_restores_it() {
    let mut rig = Rig::new();
    assert_eq!(rig.call(GET, 0x11, 1, &[]), Ok(initial()));
    assert_eq!(rig.header_for(STATION), Err(Fault::TxDropState));

    let mut ignored_fields_wrong = configured();
    for at in [156, 167, 168, 170, 172, 268, 270] {
        ignored_fields_wrong[at] = 0x7f;
    }
    assert_eq!(rig.call(SET, 0x11, 1, &ignored_fields_wrong), Ok(configured()));
    assert_eq!(rig.call(GET, 0x11, 1, &[]), Ok(configured()));
    let header = rig.header_for(STATION).unwrap();
    assert_eq!((header.slid.get(), header.dlid.get(), header.switch_id), (0x31_2345, 0x102, 0x123));
    assert_eq!((header.p_key, header.sc, header.rc), (0x8001, 5, 6));
    let header = rig.header_for([0xff; 6]).unwrap();
    assert_eq!((header.dlid.get(), header.sc), (0xf0_0002, 21));
    let config = rig.0.ports()[1].config();
    let untagged = [Cast::Unicast, Cast::Multicast].map(|cast| config.class(cast, None));
    assert_eq!(untagged.map(|class| (class.sc(), class.vl())), [(1, 2), (3, 4)]);
    assert_eq!((config.class(Cast::Unicast, Some(5)).vl(), config.mtu()), (13, 9000));

    rig.0.ports()[1].report_interface(false, &[]);
    let info = rig.call(GET, 0x11, 1, &[]).unwrap();
    assert_eq!((info[156], info[166], info[167]), (2, 3, 1));
    rig.0.ports()[1].report_interface(true, &[]);

    rig.call(SET, 0x12, 1, &with(24, &[(3, &[1]), (7, &[9]), (8, &STATION)])).unwrap();
    assert_eq!(rig.call(SET, 0x15, 1, &[]), Ok(initial()));
    assert_eq!(rig.0.ports()[1].config().mac_table().get(0), None);
    assert!(rig.0.ports()[0].config().is_forwarding());
}

#[test]
fn table_rows_steer_frames_and_read_back() {
    let mut rig = Rig::new();
    rig.call(SET, 0x11, 1, &configured()).unwrap();
    let last_two = [0x07, 0xfe, 0, 2];
    let rows = |word: &[u8]| {
        with(216, &[(0, &last_two), (4, &[1, 2, 3, 4]), (24, &STATION), (30, &[0xf0]), (36, word)])
    };
    for (word, dlid) in [([0xab, 0xcd, 0xef, 0], 0xab_cdef), ([0xab, 0xcd, 0xef, 0x20], 0x102)] {
        assert_eq!(rig.call(SET, 0x12, 1, &rows(&word)), Ok(rows(&word)));
        assert_eq!(rig.call(SET, 0x11, 1, &configured()).unwrap()[172..176], [1, 2, 3, 4]);
        assert_eq!(rig.call(GET, 0x12, 1, &with(8, &[(0, &last_two)])), Ok(rows(&word)));
        assert_eq!(rig.header_for(STATION).unwrap().dlid.get(), dlid);
    }
    let emptied = with(216, &[(0, &last_two)]);
    assert_eq!(rig.call(SET, 0x12, 1, &with(40, &[(0, &last_two), (36, &[1])])), Ok(emptied));
    assert_eq!(rig.call(GET, 0x12, 1, &with(8, &[(3, &[125])])).unwrap().len(), 2008);
}

#[test]
fn lists_come_in_parts_and_leave_out_the_ports_own_address() {
    let mut rig = Rig::new();
    let port = rig.0.ports()[0].clone();
    let groups = (0..400u16).map(|n| Mac::new([1, 0, 0x5e, 0, (n >> 8) as u8, n as u8]));
    let all: Vec<_> = groups.chain([port.config().mac(), Mac::new(STATION)]).collect();
    for addresses in [&all[1..], &all, &all] {
        port.report_interface(true, addresses);
    }
    let unicast = with(216, &[(0, &[0, 0, 0, 1, 0, 1, 0, 1]), (8, &STATION)]);
    assert_eq!(rig.call(GET, 0x13, 0, &[0; 8]), Ok(unicast));
    assert_eq!(rig.call(GET, 0x14, 0, &[0; 8]).unwrap()[..8], [0, 0, 1, 77, 1, 144, 0, 2]);
    let last = with(216, &[(0, &[1, 143, 0, 1, 1, 144, 0, 2, 1, 0, 0x5e, 0, 1, 143])]);
    assert_eq!(rig.call(GET, 0x14, 0, &[1, 143, 0, 5, 0, 0, 0, 0]), Ok(last));
    assert_eq!(rig.call(GET, 0x11, 0, &[]).unwrap()[268..272], [0, 1, 0, 2]);
}

#[test]
fn counters_lie_at_their_offsets() {
    let mut rig = Rig::new();
    rig.call(SET, 0x11, 1, &configured()).unwrap();
    let port = rig.0.ports()[1].clone();
    rig.header_for(STATION).unwrap();
    (0..2).for_each(|_| port.count_received(&[0xff; 60]));
    use Fault::*;
    let faults = [
        TxDlidZero,
        TxCarrier,
        TxDropState,
        RxBadSwitchId,
        RxRunt,
        RxOversize,
        RxDropState,
        RxForeign,
    ];
    (1..).zip(faults).for_each(|(count, fault)| port.count_dropped(fault, count));
    let expected = |len, counts: &[(usize, u8)]| {
        let mut bytes =
            with(len, &[(0, &[0, 1, 0x01, 0x23, 0, 0, 0, 77]), (15, &[6]), (23, &[30])]);
        counts.iter().for_each(|&(at, count)| bytes[at + 7] = count);
        Ok(bytes)
    };
    let summary = [
        (24, 1),
        (32, 2),
        (40, 104),
        (48, 128),
        (56, 1),
        (80, 1),
        (96, 1),
        (152, 2),
        (160, 2),
        (176, 2),
    ];
    assert_eq!(rig.call(GET, 0x20, 1, &[]), expected(360, &summary));
    let errors = [(64, 1), (80, 2), (96, 3), (104, 4), (120, 5), (128, 6), (152, 7), (160, 8)];
    assert_eq!(rig.call(GET, 0x22, 1, &[]), expected(304, &errors));
}

#[test]
fn a_bad_request_gets_its_status_and_changes_nothing() {
    let mut rig = Rig::new();
    assert_eq!(rig.call(GET, 0x01, 9, &[]).unwrap()[..8], [0x80, 0x80, 2, 0, 0, 0, 0, 18]);
    for (method, attribute) in [(GET, 0x15), (SET, 0x20), (SET, 0x01), (GET, 0x99)] {
        assert_eq!(rig.call(method, attribute, 1, &[]), Err(0x0c));
    }
    // Port 0's switch, LIDs of 32 bits, no MTU, a group's address, and SC 32.
    for (at, bad) in
        [(2, &[0, 9][..]), (20, &[0xf0]), (24, &[1]), (148, &[0, 0]), (160, &[1]), (216, &[32])]
    {
        assert_eq!(rig.call(SET, 0x11, 1, &with(280, &[(0, &configured()), (at, bad)])), Err(0x1c));
    }
    for (method, attribute, port, data) in [
        (SET, 0x11, 2, configured()),
        (SET, 0x11, 1, configured()[..279].to_vec()),
        (SET, 0x12, 1, with(40, &[(0, &[0x07, 0xff, 0, 2, 9])])),
        (SET, 0x12, 1, with(39, &[(3, &[2, 9])])),
        (GET, 0x12, 1, with(8, &[(3, &[126])])),
        (GET, 0x13, 1, with(8, &[(2, &[1, 78])])),
    ] {
        assert_eq!(rig.call(method, attribute, port, &data), Err(0x1c));
    }
    let set = datagram(SET, 0x11, 1, &configured());
    let mut status = |change: (usize, &[u8]), max_len| {
        rig.1.answer_datagram(&with(set.len(), &[(0, &set), change]), max_len).map(|reply| reply[5])
    };
    assert_eq!([status((0, &[1]), 1024), status((2, &[1]), 1024)], [Some(4); 2]);
    assert_eq!(
        [status((1, &[0x35]), 1024), status((39, &[0]), 1024), status((3, &[0x81]), 1024)],
        [None; 3]
    );
    assert_eq!(status((0, &[]), 256), Some(0x1c));
    assert_eq!(rig.call(GET, 0x11, 1, &[]), Ok(initial()));
}

#[test]
fn any_request_gets_a_reply_that_fits() {
    let (mut rig, mut random) = (Rig::new(), fastrand::Rng::with_seed(0x34));
    for _ in 0..3000 {
        let attribute = random.choice([0x01, 0x11, 0x12, 0x13, 0x14, 0x15, 0x20, 0x22]).unwrap();
        let len = random.usize(..400);
        let data: Vec<_> =
            (0..len).map(|_| if random.u8(..4) == 0 { random.u8(..) } else { 0 }).collect();
        let request = datagram(random.u8(1..4), attribute, random.u8(..3), &data);
        let max_len = 256 << random.u8(..5);
        assert!(rig.1.answer_datagram(&request, max_len).unwrap().len() <= max_len.min(2048));
        assert_eq!(rig.1.answer_datagram(&request[..random.usize(..40)], max_len), None);
    }
}
