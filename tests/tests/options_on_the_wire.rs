//! What the embedded provider sends under each retry and READ option, seen by a peer that the test
//! plays on a UDP socket.

use std::time::Duration;

use rdma_async::{
    Device, ErrorKind, ProtectionDomain, QueuePair, QueuePairOptions, RemoteRegion, Request,
};
use rdma_tests::packets::{Sender, packet};
use rdma_tests::{assert_fails, filled, run};

const SEND_ONLY: u8 = 0x04;
const READ_REQUEST: u8 = 0x0c;

fn connected(options: &QueuePairOptions) -> (QueuePair, Sender) {
    let domain = ProtectionDomain::new(&Device::open(Device::SOFT).unwrap()).unwrap();
    let pair = QueuePair::new(&domain, options).unwrap();
    let endpoint = pair.endpoint().unwrap().to_string();
    let port = endpoint.split(',').find_map(|field| field.strip_prefix("udp=")).unwrap();
    let peer = Sender::new("127.0.0.1:0", format!("127.0.0.1:{port}").parse().unwrap());
    let rest = "qp=2,psn=0,gid=127.0.0.1,lid=0,mtu=1024,reads=16,link=ethernet";
    pair.connect(&format!("rdma1,udp={},{rest}", peer.port()).parse().unwrap()).unwrap();
    (pair, peer)
}

/// The opcodes of all that `requests` put on the wire until the silent peer counts as lost.
fn sent_to_a_silent_peer(
    options: QueuePairOptions,
    requests: impl FnOnce(&ProtectionDomain) -> Vec<Request>,
) -> Vec<u8> {
    run(async {
        let (pair, peer) = connected(&options.peer_timeout(Duration::from_millis(50)));
        assert_fails(pair.execute(requests(pair.domain())).await, ErrorKind::PeerLost, &[]);
        peer.socket.set_nonblocking(true).unwrap();
        let mut bytes = [0; 128];
        std::iter::from_fn(|| peer.socket.recv(&mut bytes).ok().map(|_| bytes[0])).collect()
    })
}

fn read(domain: &ProtectionDomain) -> Request {
    Request::read(domain.allocate(8).unwrap(), RemoteRegion::new(0, 8, 1))
}

#[test]
fn a_request_is_retried_exactly_as_often_as_asked() {
    for retries in [0, 1, 7] {
        let options = QueuePairOptions::new().retry_count(retries);
        let sent = sent_to_a_silent_peer(options, |domain| vec![read(domain)]);
        assert_eq!(sent, vec![READ_REQUEST; usize::from(retries) + 1]);
    }
}

#[test]
fn no_more_reads_are_in_flight_than_the_read_depth() {
    let options = QueuePairOptions::new().retry_count(0).read_depth(3);
    let sent = sent_to_a_silent_peer(options, |domain| (0..8).map(|_| read(domain)).collect());
    assert_eq!(sent, [READ_REQUEST; 3]);
}

#[test]
fn only_a_fenced_request_waits_for_an_unanswered_read() {
    let sent = sent_to_a_silent_peer(QueuePairOptions::new().retry_count(0), |domain| {
        let send = || Request::send(filled(domain, b"x"));
        vec![send().with_fence(), read(domain), send(), send().with_fence()]
    });
    assert_eq!(sent, [SEND_ONLY, READ_REQUEST, SEND_ONLY]);
}

#[test]
fn a_receiver_that_is_not_ready_states_its_rnr_timer() {
    run(async {
        let (pair, peer) = connected(&QueuePairOptions::new().rnr_timer(Duration::from_millis(5)));
        peer.send(&peer.seal(&packet(SEND_ONLY, pair.number(), 0, b"word")));
        let mut answer = [0; 64];
        peer.socket.recv(&mut answer).unwrap();
        // The syndrome of an RNR NAK, with the code for 5.12 ms.
        assert_eq!(answer[12], 0x20 | 18);
    });
}
