//! The entry point for the fuzz target. It takes any bytes, and panics only if it finds a bug.

use super::flow_control::FlowControl;
use super::frame::{Header, Kind, MIN_MESSAGE, parse_hello};

/// Treats `input` as a peer's messages, interleaved with an application's reads and writes. Checks
/// that neither end ever has more data in flight than the other has granted credits for.
pub fn frames(input: &[u8]) {
    assert!(parse_hello(input).ok().is_none_or(|size| size >= MIN_MESSAGE));
    let Some((&window, steps)) = input.split_first_chunk() else { return };
    let window = u16::from_le_bytes(window).max(1);
    let (mut flow, mut unread, mut granted) = (FlowControl::new(window), 0, 0);
    for &[action, kind, high, low] in steps.as_chunks().0 {
        match action % 4 {
            0 => {
                let immediate = u32::from_be_bytes([kind, action, high, low]);
                let Ok(header) = Header::decode(Some(immediate)) else { return };
                assert_eq!(Header::decode(Some(header.encode())).ok(), Some(header));
                if flow.receive(header, usize::from(action / 4 % 2)).is_err() {
                    return;
                }
                granted += i64::from(header.credits);
                unread += u32::from(header.kind == Kind::Data);
            }
            1 => flow.free(std::mem::take(&mut unread) as u16),
            2 if flow.may_send_data() => granted -= i64::from(flow.data().kind == Kind::Data),
            _ => _ = flow.control(kind == 0xff),
        }
        assert!(unread <= window.into() && granted >= 0);
    }
}

#[test]
fn every_short_exchange_keeps_to_the_window() {
    let steps =
        [[0, 1, 0, 1], [4, 2, 0, 0], [0, 3, 0xff, 0xfe], [0, 4, 0, 0], [1; 4], [2; 4], [3; 4]];
    for choices in 0..steps.len().pow(5) {
        let exchange = (0..5).flat_map(|at| steps[choices / steps.len().pow(at) % steps.len()]);
        frames(&Vec::from_iter([1, 0].into_iter().chain(exchange)));
    }
}
