//! The other end of ibv_rc_pingpong and ibv_ud_pingpong, which run with `-s 1000 -n 100`.
//!
//! `RDMA_TEST_LISTEN=IP` makes this the server, and `RDMA_TEST_CONNECT=IP` the client. Both stock
//! programs send from the buffer that they receive in, so what they return can be checked.

use std::io::{Read, Write};
use std::net::{TcpListener, TcpStream};

use rdma_async::{
    DatagramAddress, DatagramOptions, DatagramPair, Gid, ProtectionDomain, QueuePair,
    QueuePairOptions,
};
use rdma_tests::*;

const PORT: u16 = 18_515;
const SIZE: usize = 1000;
const ROUNDS: usize = 100;
/// What their buffer starts with.
const FILLING: u8 = 0x7b;

/// The TCP connection on which the two ends trade `LID:QPN:PSN:GID`, in hex and ended by a zero.
struct Introduction {
    stream: TcpStream,
    is_client: bool,
}

impl Introduction {
    fn begin() -> Self {
        let (stream, is_client) = match std::env::var("RDMA_TEST_LISTEN") {
            Ok(host) => (TcpListener::bind((host, PORT)).unwrap().accept().unwrap().0, false),
            Err(_) => {
                let host = std::env::var("RDMA_TEST_CONNECT").unwrap();
                (TcpStream::connect((host, PORT)).unwrap(), true)
            }
        };
        Self { stream, is_client }
    }

    fn options(&self) -> QueuePairOptions {
        QueuePairOptions::new().gid(self.stream.local_addr().unwrap().ip().into())
    }

    /// A server speaks only once `connect` has made it ready, since the client sends at once.
    fn trade<T>(&mut self, number: u32, psn: u32, connect: impl FnOnce(u32, u32, Gid) -> T) -> T {
        let gid = u128::from_be_bytes(Gid::from(self.stream.local_addr().unwrap().ip()).octets());
        let ours = format!("0000:{number:06x}:{psn:06x}:{gid:032x}\0");
        if self.is_client {
            self.stream.write_all(ours.as_bytes()).unwrap();
        }
        let mut theirs = String::new();
        (&self.stream).take(ours.len() as u64).read_to_string(&mut theirs).unwrap();
        let fields = theirs.trim_end_matches('\0').split(':');
        let fields = Vec::from_iter(fields.map(|hex| u128::from_str_radix(hex, 16).unwrap()));
        let result = connect(fields[1] as u32, fields[2] as u32, Gid::new(fields[3].to_be_bytes()));
        if self.is_client {
            self.stream.write_all(b"done\0").unwrap();
        } else {
            self.stream.write_all(ours.as_bytes()).unwrap();
            self.stream.read_exact(&mut [0; 5]).unwrap();
        }
        result
    }

    async fn play(&self, send: impl AsyncFn(&[u8]), receive: impl AsyncFn() -> Vec<u8>) {
        let mut expected = vec![FILLING; SIZE];
        for round in 0..ROUNDS {
            if !self.is_client {
                assert!(receive().await == expected, "round {round}");
            }
            expected = pattern(round, SIZE);
            send(&expected).await;
            if self.is_client {
                assert!(receive().await == expected, "round {round}");
            }
        }
    }
}

#[test]
#[ignore = "needs ibv_rc_pingpong -m 256 at the other end"]
fn rc() {
    run(async {
        let (mut introduction, domain) = (Introduction::begin(), ProtectionDomain::new(&device()));
        let (domain, options) = (domain.unwrap(), introduction.options());
        let pair = QueuePair::new(&domain, &options).unwrap();
        let post = || pair.post_recv(domain.allocate(SIZE).unwrap()).unwrap();
        post();
        introduction.trade(pair.number(), pair.endpoint().unwrap().first_psn(), |qp, psn, gid| {
            let text =
                format!("rdma1,qp={qp},psn={psn},gid={gid},lid=0,mtu=256,reads=1,link=ethernet");
            pair.connect(&text.parse().unwrap()).unwrap();
        });
        let send = async |bytes: &[u8]| drop(pair.send(filled(&domain, bytes)).await.unwrap());
        let receive = async || {
            post();
            pair.recv().await.unwrap().into_buffer().unwrap().to_vec()
        };
        introduction.play(send, receive).await;
    });
}

#[test]
#[ignore = "needs ibv_ud_pingpong at the other end"]
fn ud() {
    run(async {
        let (mut introduction, domain) = (Introduction::begin(), ProtectionDomain::new(&device()));
        let options = DatagramOptions::new().queue_pair(introduction.options());
        let is_embedded = device().name() == rdma_async::Device::SOFT;
        let options = if is_embedded { options.udp_port(4791) } else { options };
        let pair = DatagramPair::new(&domain.unwrap(), &options).unwrap();
        let post = || pair.post_recv(pair.domain().allocate(pair.mtu().bytes()).unwrap()).unwrap();
        post();
        let peer = introduction.trade(pair.address().number(), 0, |number, _, gid| {
            pair.address_handle(&DatagramAddress::roce(gid, number)).unwrap()
        });
        let send = async |bytes: &[u8]| {
            pair.send_to(filled(pair.domain(), bytes), &peer).await.unwrap();
        };
        let receive = async || {
            post();
            pair.recv().await.unwrap().payload().to_vec()
        };
        introduction.play(send, receive).await;
    });
}
