//! VNIC ports and frames for tests.

use rdma_async::Mac;
use rdma_async::vnic::{
    Carrier, CarrierOptions, DatagramCarrier, ExtendedLid, Frame, Peers, PortConfig, Vnic, VnicPort,
};

use crate::{device, pattern};

/// The LID with this value.
pub fn lid(value: u32) -> ExtendedLid {
    ExtendedLid::new(value).unwrap()
}

/// A carrier on the device under test, with no peers.
pub async fn carrier() -> DatagramCarrier {
    DatagramCarrier::open(&device(), &CarrierOptions::new(), &Peers::new()).await.unwrap()
}

/// Hosts with the LIDs from 1, each with a port on each of its switches, that all know each other.
pub async fn fabric(hosts: &[&[u16]]) -> Vec<Vnic> {
    let mut vnics = Vec::new();
    for (own, switches) in (1..).zip(hosts) {
        let configs = switches.iter().map(|&switch| PortConfig::new(lid(own), switch));
        vnics.push(Vnic::new(carrier().await, configs).unwrap());
    }
    for vnic in &vnics {
        vnic.carrier().set_peers(&peers(&vnics)).await.unwrap();
    }
    vnics
}

/// The table of a [`fabric`].
pub fn peers(vnics: &[Vnic]) -> Peers {
    let add =
        |peers: Peers, (own, vnic): (_, &Vnic)| peers.peer(lid(own), vnic.carrier().address());
    (1..).zip(vnics).fold(Peers::new(), add)
}

/// A frame of `len` bytes, which depend on the length.
pub fn bytes(to: Mac, tci: Option<u16>, len: usize) -> Vec<u8> {
    let mut bytes = [to.octets(), [2; 6]].concat();
    bytes.extend(tci.iter().flat_map(|tci| [[0x81, 0], tci.to_be_bytes()]).flatten());
    bytes.extend([0x88, 0xb5]);
    bytes.extend(pattern(len, len));
    bytes.truncate(len);
    bytes
}

/// A frame of `port` that holds `bytes`.
pub async fn frame(port: &VnicPort<impl Carrier>, bytes: &[u8]) -> Frame {
    let mut frame = port.frame().await.unwrap();
    frame.copy_from(bytes).unwrap();
    frame
}

/// Sends `bytes`, which must not be dropped.
pub async fn send(port: &VnicPort<impl Carrier>, bytes: &[u8]) {
    port.send(frame(port, bytes).await).await.unwrap();
}

/// Sends `bytes` from one port, and asserts that they are the next frame of each of `receivers`.
pub async fn assert_arrives(from: &VnicPort, bytes: &[u8], receivers: &[&VnicPort]) {
    send(from, bytes).await;
    for receiver in receivers {
        assert_eq!(*receiver.recv().await.unwrap(), *bytes);
    }
}
