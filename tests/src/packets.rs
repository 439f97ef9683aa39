//! RoCE packets built byte by byte, for tests that play a peer which breaks the rules.

use std::net::{Ipv4Addr, SocketAddr, UdpSocket};

use rdma_async::RemoteRegion;

/// A UDP socket on loopback that sends to one other.
#[derive(Debug)]
pub struct Sender {
    /// Where answers arrive.
    pub socket: UdpSocket,
    target: SocketAddr,
}

impl Sender {
    /// A sender at `source`, which must be IPv4.
    pub fn new(source: impl std::net::ToSocketAddrs, target: SocketAddr) -> Self {
        Self { socket: UdpSocket::bind(source).unwrap(), target }
    }

    /// Its own UDP port.
    pub fn port(&self) -> u16 {
        self.socket.local_addr().unwrap().port()
    }

    /// `packet` with its ICRC.
    pub fn seal(&self, packet: &[u8]) -> Vec<u8> {
        let ends = [self.socket.local_addr().unwrap(), self.target];
        let len = packet.len() as u16 + 12;
        let mut covered = vec![0xff; 8];
        covered
            .extend([0x45ff, len + 20, 0, 0x4000, 0xff11, 0xffff].map(u16::to_be_bytes).concat());
        covered.extend(
            ends.map(|end| end.ip().to_string().parse::<Ipv4Addr>().unwrap().octets()).concat(),
        );
        covered
            .extend([ends[0].port(), ends[1].port(), len, 0xffff].map(u16::to_be_bytes).concat());
        covered.extend([&packet[..4], &[0xff], &packet[5..]].concat());
        [packet, &crc32fast::hash(&covered).to_le_bytes()].concat()
    }

    /// Sends the bytes as they are.
    pub fn send(&self, datagram: &[u8]) {
        self.socket.send_to(datagram, self.target).unwrap();
    }
}

/// A packet that asks for an acknowledgement. `rest` must be whole words.
pub fn packet(opcode: u8, number: u32, psn: u32, rest: &[u8]) -> Vec<u8> {
    let header = [u32::from(opcode) << 24 | 0xffff, number, 1 << 31 | psn];
    [&header.map(u32::to_be_bytes).concat(), rest].concat()
}

/// A WRITE of one packet, which claims to fill `target`.
pub fn write(number: u32, psn: u32, target: RemoteRegion, payload: &[u8]) -> Vec<u8> {
    let (address, rest) = (target.address().to_be_bytes(), [target.key(), target.len() as u32]);
    packet(
        0x0a,
        number,
        psn,
        &[&address, &rest.map(u32::to_be_bytes).concat()[..], payload].concat(),
    )
}

/// An unreliable datagram.
pub fn datagram(number: u32, q_key: u32, payload: &[u8]) -> Vec<u8> {
    packet(0x64, number, 0, &[&[q_key, 1].map(u32::to_be_bytes).concat(), payload].concat())
}

/// A request to connect to the service at `port`, as from an embedded peer.
pub fn connection_request(port: u16, id: u32) -> Vec<u8> {
    let mut mad = [0; 256];
    mad[..4].copy_from_slice(&[1, 7, 2, 3]);
    mad[17] = 0x10;
    mad[24..28].copy_from_slice(&id.to_be_bytes());
    mad[32..40].copy_from_slice(&(0x0106_0000 | u64::from(port)).to_be_bytes());
    mad[40..44].copy_from_slice(b"\x02RAS");
    (mad[58], mad[74], mad[165]) = (2, 3 << 4, 4 << 4); // Queue pair, MTU and IP version.
    datagram(1, 0x8001_0000, &mad)
}
