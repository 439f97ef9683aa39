//! The entry point for the fuzz target. It takes any bytes, and panics only if it finds a bug.

use std::collections::BTreeSet;

use super::{CallId, CallTable, Frame, Hello, Side};

const MAX_CALLS: usize = 70;

/// What an id can be waiting for.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Awaited {
    Answer,
    ReleaseOfRequest,
    ReleaseOfReply,
}

/// Treats `input` as a hello, and as the frames that two ends exchange. Checks that whatever
/// parses is emitted as the same bytes, and that the table of calls agrees with a simple model.
pub fn messages(mut input: &[u8]) {
    let own = Hello { max_message_size: 8192, max_calls: 256, max_body_size: 9, max_bytes: 99 };
    if let Ok(hello) = Hello::parse(input, Side::Client) {
        let agreed = own.agree(&hello);
        assert_eq!(Hello::parse(&agreed.emit(Side::Server), Side::Server).ok(), Some(agreed));
    }
    let (mut table, mut model) = (CallTable::new(MAX_CALLS), BTreeSet::new());
    loop {
        let before = input;
        let Ok(frame) = Frame::parse(&mut input) else { return };
        let mut emitted = vec![0; frame.encoded_len()];
        frame.emit(&mut emitted);
        assert_eq!(emitted, before[..before.len() - input.len()]);

        apply(&frame, input.len() % 16 < 8, &mut table, &mut model);
        let in_use = BTreeSet::from_iter(model.iter().map(|&(id, _)| id));
        assert_eq!(table.len(), in_use.len());
        assert_eq!(Some(table.vacant_id()), (0..).find(|id| !in_use.contains(id)));
    }
}

fn apply(
    frame: &Frame<&[u8]>,
    is_from_client: bool,
    table: &mut CallTable<CallId>,
    model: &mut BTreeSet<(CallId, Awaited)>,
) {
    let mut answer = |id, is_remote| {
        let is_valid = model.remove(&(id, Awaited::Answer));
        assert_eq!(table.answer(id, is_remote).ok(), is_valid.then_some(id));
        model.extend((is_valid && is_remote).then_some((id, Awaited::ReleaseOfReply)));
    };
    match *frame {
        Frame::Reply { id, ref body } => answer(id, body.is_remote()),
        Frame::Status { id, .. } => answer(id, false),
        Frame::Call { id, ref body, .. } => {
            let is_valid = usize::from(id) < MAX_CALLS && model.iter().all(|it| it.0 != id);
            assert_eq!(table.open(id, body.is_remote(), || id).is_ok(), is_valid);
            model.extend(is_valid.then_some((id, Awaited::Answer)));
            model.extend((is_valid && body.is_remote()).then_some((id, Awaited::ReleaseOfRequest)));
        }
        Frame::Release { id } => {
            let (owner, awaited) = match is_from_client {
                true => (Side::Server, Awaited::ReleaseOfReply),
                false => (Side::Client, Awaited::ReleaseOfRequest),
            };
            assert_eq!(table.release(id, owner).is_ok(), model.remove(&(id, awaited)));
        }
        Frame::Cancel { id } => {
            assert_eq!(table.unanswered(id).is_some(), model.contains(&(id, Awaited::Answer)));
        }
        Frame::Drain => {}
    }
}

#[test]
fn random_exchanges_agree_with_the_model() {
    use super::Payload;

    for seed in 0..1000 {
        let (mut random, mut input) = (fastrand::Rng::with_seed(seed), Vec::new());
        for _ in 0..60 {
            let id = random.choice([0, 1, 2, 64, 69, 70]).unwrap();
            let body = match random.bool() {
                true => Payload::Inline(&b"body"[..random.usize(..5)]),
                false => Payload::Remote(rdma_async::RemoteRegion::new(1, 2, 3)),
            };
            let frame = match random.u8(..6) {
                0 | 1 => Frame::Call { id, method: 1, timeout: None, body },
                2 => Frame::Reply { id, body },
                3 => Frame::Cancel { id },
                _ => Frame::Release { id },
            };
            let start = input.len();
            input.resize(start + frame.encoded_len(), 0);
            frame.emit(&mut input[start..]);
        }
        messages(&input);
        let changed = random.usize(..input.len());
        input[changed] = random.u8(..);
        messages(&input);
    }
}
