//! Ingress points for the fuzz targets. Each takes any bytes, and panics only if it finds a bug.

#![forbid(unsafe_code)]

use std::fmt::{Debug, Display};
use std::hint::black_box;
use std::time::Instant;

use rdma_core::Lid;

use crate::attributes::*;
use crate::engine::{Engine, Policy, Transaction, Waiter};
use crate::error::Result;
use crate::message::{Address, Destination, DirectedRoute, Message, Method, Reply, Request};
pub use crate::vnic::fuzzing::traffic;

/// Treats `input` as an incoming request and as the reply to a transaction, and parses its data as
/// each kind of attribute.
pub fn replies(input: &[u8]) {
    if let Ok(route) = String::from_utf8_lossy(input).parse::<DirectedRoute>() {
        assert_eq!(route.to_string().parse::<DirectedRoute>().unwrap(), route);
    }
    let source = Address::from(Lid::new(1));
    let Some(message) = Message::new(input.to_vec(), source) else { return };
    black_box((format!("{message:?}"), Reply::new(message.data()).encode(&message).ok()));
    let _ = Reply::table(&[message.data()]).encode(&message);
    Reader.finish(Ok(message.clone()));

    let (mut engine, now) = (Engine::new(Policy::default(), Some(source), 0), Instant::now());
    let request = Request::new(message.class(), Method::GET, message.attribute());
    let Ok(transaction) = Transaction::new(Destination::SubnetManager, &request, Reader) else {
        return;
    };
    engine.start(transaction);
    // However often the peer redirects or says that it is busy, the transaction ends.
    for _ in 0..100 {
        while let Some(id) = engine.poll_transmit(now).map(|sent| sent.id) {
            let mut reply = input.to_vec();
            reply[12..16].copy_from_slice(&id.to_be_bytes());
            engine.receive(now, Message::new(reply, source).unwrap());
        }
        let Some(next_deadline) = engine.next_deadline() else { return };
        engine.advance(next_deadline);
    }
    panic!("the transaction never ends");
}

struct Reader;

impl Waiter for Reader {
    fn is_cancelled(&self) -> bool {
        false
    }

    fn finish(self, outcome: Result<Message>) {
        let readers = [
            attribute::<ClassPortInfo>,
            attribute::<ExtendedPortCounters>,
            attribute::<NodeInfo>,
            attribute::<PortCounters>,
            attribute::<PortInfo>,
            attribute::<SwitchInfo>,
            attribute::<Text>,
            notice,
            table::<GuidInfoRecord>,
            table::<LinkRecord>,
            table::<McMemberRecord>,
            table::<NodeRecord>,
            table::<PathRecord>,
            table::<PortInfoRecord>,
            table::<ServiceRecord>,
        ];
        if let Ok(message) = outcome {
            readers[message.modifier() as usize % readers.len()](&message);
        }
    }
}

/// Formats the attribute, which decodes each of its fields, and checks that the text is safe for a
/// terminal.
fn attribute<A: Attribute + Debug + Display>(message: &Message) {
    if let Ok(attribute) = A::parse(message.data()) {
        let shown = format!("{attribute} {attribute:?}");
        assert!(!shown.contains(|c: char| c.is_control() && c != '\n'), "{shown:?}");
    }
}

fn table<R: Record + Debug + Display>(message: &Message) {
    attribute::<R>(message);
    let count = Query::<R>::parse_table(message).map_or(0, |records| records.len());
    assert!(count * R::LEN <= message.data().len());
}

fn notice(message: &Message) {
    attribute::<Notice>(message);
    if let Ok(notice) = Notice::from_bytes(message.data()) {
        black_box((notice.details(), notice.subject_gid(), notice.subject_lid()));
    }
}

#[test]
fn random_input_breaks_nothing() {
    let mut rng = fastrand::Rng::with_seed(0);
    for _ in 0..1000 {
        replies(&Vec::from_iter((0..rng.usize(..400)).map(|_| rng.u8(..) >> rng.u8(..8))));
    }
}
