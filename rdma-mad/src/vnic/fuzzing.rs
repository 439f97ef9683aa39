//! The entry point for the fuzz target. It takes any bytes, and panics only if it finds a bug.

use rdma_core::vnic::{PortConfig, Switchboard};
use rdma_core::wire::vnic::{HEADER_LEN, MIN_FRAME_LEN, decapsulate, packet_len};

use super::EthernetAgent;

/// Treats `input` as a 16B packet, then as a manager's datagram, and then as a frame for the ports
/// that this datagram may just have reconfigured.
pub fn traffic(input: &[u8]) {
    let configs = [PortConfig::new("1".parse().unwrap(), 0), PortConfig::default()];
    let board = Switchboard::new(configs, 4096).unwrap();
    if let Some((port, frame)) = board.decapsulate(input) {
        board.ports()[port].count_received(&input[frame]);
    }
    let mut agent = EthernetAgent::new(&board);
    assert!(agent.answer_datagram(input, 1024).is_none_or(|reply| reply.len() <= 1024));

    let mut buffer = vec![0; packet_len(input.len())];
    for port in board.ports() {
        buffer[HEADER_LEN..][..input.len()].copy_from_slice(input);
        let Ok(sent) = port.encapsulate(&mut buffer, input.len(), |_| true) else { continue };
        let (header, frame) = decapsulate(&buffer[..sent.packet_len()]).unwrap();
        assert_eq!((header.dlid, frame.len()), (sent.dlid(), input.len().max(MIN_FRAME_LEN)));
        assert!(buffer[frame].starts_with(input));
    }
}

#[test]
fn random_input_breaks_nothing() {
    let mut rng = fastrand::Rng::with_seed(0);
    for _ in 0..300 {
        traffic(&Vec::from_iter((0..rng.usize(..400)).map(|_| rng.u8(..))));
    }
}
