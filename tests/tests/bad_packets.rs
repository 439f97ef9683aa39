//! The embedded provider against single packets that are wrong: each is counted, and changes nothing.

use std::net::SocketAddr;
use std::sync::Mutex;

use rdma_async::{
    Access, Counters, DatagramOptions, DatagramPair, Device, ErrorKind, ExposedMemory,
    ProtectionDomain, QueuePair, QueuePairOptions, RemoteRegion,
};
use rdma_tests::packets::{Sender, datagram, packet, write};
use rdma_tests::*;

const UNTOUCHED: [u8; 64] = [7; 64];

/// Corrupt, stray, shed and refused.
fn drops(counters: Counters) -> [u64; 4] {
    let drops = counters.drops().unwrap();
    [drops.corrupt(), drops.stray(), drops.shed(), drops.refused()]
}

/// Runs `test` alone, since the device's counts are the whole process's, and returns what it added.
fn dropped_in(test: impl AsyncFnOnce(&ProtectionDomain)) -> [u64; 4] {
    static ALONE: Mutex<()> = Mutex::new(());
    let (_alone, device) = (ALONE.lock(), Device::open(Device::SOFT).unwrap());
    let before = drops(device.counters());
    run(test(&ProtectionDomain::new(&device).unwrap()));
    std::array::from_fn(|cause| drops(device.counters())[cause] - before[cause])
}

/// A queue pair with exposed memory, whose peer is the test.
struct Target {
    pair: QueuePair,
    memory: ExposedMemory,
    address: SocketAddr,
    peer: Sender,
}

impl Target {
    fn new(domain: &ProtectionDomain, access: Access) -> Self {
        let pair = QueuePair::new(domain, &QueuePairOptions::new()).unwrap();
        let endpoint = pair.endpoint().unwrap().to_string();
        let port = endpoint.split(',').find_map(|field| field.strip_prefix("udp=")).unwrap();
        let address = format!("127.0.0.1:{port}").parse().unwrap();
        let peer = Sender::new("127.0.0.1:0", address);
        let rest = "qp=2,psn=0,gid=127.0.0.1,lid=0,mtu=1024,reads=1,link=ethernet";
        pair.connect(&format!("rdma1,udp={},{rest}", peer.port()).parse().unwrap()).unwrap();
        let memory = domain.expose(filled(domain, &UNTOUCHED), access).unwrap();
        Self { pair, memory, address, peer }
    }

    fn good_write(&self) -> Vec<u8> {
        write(self.pair.number(), 0, self.memory.remote(), &[1; 64])
    }

    /// The syndrome of the answer. Packets that were sent earlier have been dealt with by then.
    fn ask(&self, packet: &[u8]) -> u8 {
        self.peer.send(&self.peer.seal(packet));
        let mut answer = [0; 64];
        self.peer.socket.recv(&mut answer).unwrap();
        answer[12]
    }

    fn assert_untouched(&self) {
        let mut bytes = [0; 64];
        self.memory.read_at(0, &mut bytes).unwrap();
        assert_eq!(bytes, UNTOUCHED);
    }

    /// Nothing has changed so far, and the same WRITE works when all is right with it.
    fn assert_unharmed(self) {
        let duplicate = write(self.pair.number(), 0xff_ffff, RemoteRegion::new(0, 0, 0), &[]);
        assert_eq!(self.ask(&duplicate) >> 5, 0);
        self.assert_untouched();
        assert_eq!(self.ask(&self.good_write()) >> 5, 0);
        assert_eq!(*self.memory.revoke().unwrap(), [1; 64]);
    }
}

#[test]
fn a_changed_or_missing_byte_fails_the_icrc() {
    let dropped = dropped_in(async |domain| {
        let target = Target::new(domain, Access::WRITE);
        let good = target.peer.seal(&target.good_write());
        // Switches may change the fifth byte.
        for at in (0..good.len()).filter(|&at| at != 4) {
            let mut changed = good.clone();
            changed[at] ^= 1 << (at % 8);
            target.peer.send(&changed);
        }
        (1..28).for_each(|len| target.peer.send(&good[..len]));
        target.assert_unharmed();
    });
    assert_eq!(dropped, [95 + 27, 0, 0, 0]);
}

#[test]
fn only_the_peers_address_and_port_reach_a_queue_pair() {
    let dropped = dropped_in(async |domain| {
        let target = Target::new(domain, Access::WRITE);
        for source in [("127.0.0.1", 0), ("127.0.0.2", target.peer.port())] {
            let stranger = Sender::new(source, target.address);
            stranger.send(&stranger.seal(&target.good_write()));
        }
        let elsewhere = write(target.pair.number() ^ 1, 0, target.memory.remote(), &[1; 64]);
        target.peer.send(&target.peer.seal(&elsewhere));
        let pair = target.pair.clone();
        target.assert_unharmed();
        assert_eq!(drops(pair.counters()), [0, 2, 0, 0]);
    });
    assert_eq!(dropped, [0, 3, 0, 0]);
}

#[test]
fn a_wrong_key_range_access_or_form_is_refused_and_ends_the_connection() {
    const INVALID: u8 = 0x61;
    const NO_ACCESS: u8 = 0x62;
    // The access granted; what is added to the address, claimed as the length, and flipped in the
    // key; the opcode; and the answer.
    let cases = [
        (Access::WRITE, (0, 64, 1), 0x0a, NO_ACCESS),
        (Access::WRITE, (1, 64, 0), 0x0a, NO_ACCESS),
        (Access::WRITE, (-1, 64, 0), 0x0a, NO_ACCESS),
        (Access::WRITE, (i64::MIN, 64, 0), 0x0a, NO_ACCESS),
        (Access::READ | Access::ATOMIC, (0, 64, 0), 0x0a, NO_ACCESS),
        (Access::WRITE, (0, 64, 0), 0x0c, NO_ACCESS),
        (Access::READ | Access::WRITE, (0, 64, 0), 0x14, NO_ACCESS),
        (Access::WRITE, (0, 8, 0), 0x0a, INVALID),
        (Access::WRITE, (0, 64, 0), 0x08, INVALID),
        (Access::WRITE, (0, 64, 0), 0x1f, INVALID),
    ];
    let dropped = dropped_in(async |domain| {
        for (access, (offset, len, flip), opcode, answer) in cases {
            let target = Target::new(domain, access);
            let (number, remote) = (target.pair.number(), target.memory.remote());
            target.pair.post_recv(domain.allocate(8).unwrap()).unwrap();
            let address = remote.address().wrapping_add_signed(offset);
            let bad =
                write(number, 0, RemoteRegion::new(address, len, remote.key() ^ flip), &[1; 64]);
            assert_eq!(target.ask(&packet(opcode, number, 0, &bad[12..])), answer);
            assert_fails(target.pair.recv().await, ErrorKind::QueuePairFailed, &[]);
            assert_eq!(target.ask(&target.good_write()), answer);
            target.assert_untouched();
            assert_eq!(drops(target.pair.counters()), [0, 0, 0, 1]);
        }
    });
    assert_eq!(dropped, [0, 0, 0, cases.len() as u64]);
}

#[test]
fn a_datagram_needs_the_key_and_a_receive_that_holds_it() {
    let dropped = dropped_in(async |domain| {
        let pair = DatagramPair::new(domain, &DatagramOptions::new()).unwrap();
        pair.post_recv(domain.allocate(pair.mtu().bytes()).unwrap()).unwrap();
        let (number, q_key) = (pair.address().number(), pair.address().q_key());
        let target = ([127, 0, 0, 1], pair.address().udp_port().unwrap()).into();
        let sender = Sender::new("127.0.0.1:0", target);
        for (q_key, payload) in [(!q_key, &[1; 4][..]), (q_key, &[2; 4100]), (q_key, &[3; 4])] {
            sender.send(&sender.seal(&datagram(number, q_key, payload)));
        }

        assert_eq!(pair.recv().await.unwrap().payload(), [3; 4]);
    });
    assert_eq!(dropped, [0, 1, 1, 0]);
}
