//! What the fuzz targets call. Each takes any bytes, and panics only on a bug.

#![forbid(unsafe_code)]

use std::fmt::{Debug, Display};
use std::net::SocketAddr;
use std::str::FromStr;

use crate::address::{DatagramAddress, Endpoint, Gid, Guid, Lid, Mac};
use crate::buffer::{RemoteMemory, RemoteRegion};
use crate::wire::cm::{Body, Message};
use crate::wire::grh;
use crate::wire::icrc::Icrc;
use crate::wire::mad::MAD_LEN;
use crate::wire::roce::{Header, padding};

/// Transport headers, the ICRC and the route header.
pub fn roce(input: &[u8]) {
    if let Some((header, payload)) = Header::parse(input) {
        let mut packet = Vec::new();
        header.emit(payload.len(), &mut packet);
        packet.extend(payload);
        packet.resize(packet.len() + padding(payload.len()), 0);
        assert_eq!(Header::parse(&packet), Some((header, payload)));
    }
    let id = input.last_chunk().map_or(0, |&id| u16::from_be_bytes(id));
    for source in ["192.0.2.1:49152", "[2001:db8::1]:49152"] {
        let source: SocketAddr = source.parse().unwrap();
        let destination = SocketAddr::new(source.ip(), 4791);
        Icrc::new(source, destination).verify(id, input);
        let sealed =
            [input, &Icrc::new(source, destination).compute(id, input).to_le_bytes()].concat();
        assert_eq!(Icrc::new(source, destination).verify(0, &sealed), Some(input));
    }
    if let Some(gid) = input.first_chunk().and_then(grh::source) {
        assert_eq!(grh::source(&grh::from_source(gid)), Some(gid));
    }
}

/// Connection manager messages.
pub fn cm(input: &[u8]) {
    Message::parse(input);
    let mut mad = input.to_vec();
    mad.resize(MAD_LEN, 0);
    let Some(message) = Message::parse(&mad) else { return };
    let again = Message::parse(&message.emit()).expect("what was emitted parses");
    match (message.body, again.body) {
        // A request that mixes address families has no form of its own.
        (Body::Request(first), Body::Request(second))
            if first.source.is_ipv4() != first.destination.is_ipv4() =>
        {
            assert_eq!(first.offer, second.offer)
        }
        (first, second) => assert_eq!(first, second),
    }
}

/// Endpoints, addresses and remote regions, as peers and users write them.
pub fn addresses(input: &[u8]) {
    fn round_trip<T: FromStr<Err: Debug> + Display + Debug + PartialEq>(text: &str) {
        if let Ok(value) = text.parse::<T>() {
            assert_eq!(value.to_string().parse::<T>().unwrap(), value);
        }
    }
    let text = &*String::from_utf8_lossy(input);
    // In place of one value of a valid line, the input soon reaches each field's parser.
    let valid = "qp=2,psn=3,q_key=4,gid=fd00::1,lid=5,mtu=1024,reads=6,udp=7,link=ethernet";
    let (key, _) = text.split_once('=').unwrap_or_default();
    let others = valid.split(',').filter(|field| !field.starts_with(key));
    let fields = Vec::from_iter(others.chain([text])).join(",");
    for line in [text, &format!("rdma1,{fields}"), &format!("rdma-ud1,{fields}")] {
        round_trip::<Endpoint>(line);
        round_trip::<DatagramAddress>(line);
    }
    round_trip::<Gid>(text);
    round_trip::<Guid>(text);
    round_trip::<Lid>(text);
    round_trip::<Mac>(text);
    if let Ok(memory) = RemoteMemory::from_bytes(&[b"RMEM\x01", input].concat()) {
        assert_eq!(RemoteMemory::from_bytes(&memory.to_bytes()).unwrap(), memory);
    }
    let Ok(region) = RemoteRegion::from_bytes(input) else { return };
    let (encoded, rest) = input.split_at(RemoteRegion::ENCODED_LEN);
    assert_eq!(region.to_bytes(), encoded);
    if let &[offset, len, ..] = rest.as_chunks().0
        && let Ok(part) = region.slice(u64::from_be_bytes(offset), u64::from_be_bytes(len))
    {
        assert!(part.address() - region.address() + part.len() <= region.len());
    }
}

/// The embedded engine as a whole, against a hostile peer.
pub fn engine(input: &[u8]) {
    crate::transport::fuzzing::run(input);
}

/// A link through shared memory, on whose pages the peer scribbles.
pub fn shared_memory(input: &[u8]) {
    crate::transport::shm::fuzzing::run(input);
}

#[test]
fn random_input_breaks_nothing() {
    let mut rng = fastrand::Rng::with_seed(0);
    for _ in 0..300 {
        // Mostly small values, which name the valid opcodes and the expected sequence numbers.
        let input: Vec<_> = (0..rng.usize(..600)).map(|_| rng.u8(..) >> rng.u8(..8)).collect();
        [roce, cm, addresses, engine, shared_memory].iter().for_each(|target| target(&input));
    }
}
