//! Whatever the link does, the two ends agree on how a handshake went, and then forget it.

use super::for_each_seed;
use super::network::{Faults, Network};
use crate::address::{Guid, Mtu};
use crate::transport::{ManagerEvent, SessionEvent};
use crate::wire::cm::{Body, Message, Offer, RejectReason, Request};
use crate::wire::extensions::{EMBEDDED_GUID_PREFIX, Extensions};

fn offer(number: u32) -> Offer {
    let guid = Guid::new(u64::from(EMBEDDED_GUID_PREFIX) << 32);
    let (private_data, extensions) = (Vec::new(), Extensions::parse(u32::MAX));
    Offer {
        guid,
        number,
        first_psn: 1,
        reads_served: 1,
        reads_issued: 1,
        private_data,
        extensions,
        rendezvous: None,
    }
}

/// Runs until `end` hears something about a session.
fn event_at(network: &mut Network, end: usize) -> SessionEvent {
    loop {
        let events = &mut network.engines[end].cm.events;
        events.retain(|event| matches!(event, ManagerEvent::Session(_, event) if *event != SessionEvent::Unanswered));
        if let Some(ManagerEvent::Session(_, event)) =
            (!events.is_empty()).then(|| events.remove(0))
        {
            return event;
        }
        assert!(network.step() || !network.engines[end].cm.events.is_empty(), "no events");
    }
}

#[test]
fn one_request_makes_one_connection_or_one_rejection() {
    for_each_seed(500, |mut rng| {
        let mut network = Network::random(rng.fork());
        let (flow, service) = (network.flow(0, 1), network.flow(0, 1).remote);
        assert!(network.engines[1].cm.listen(service, 4));
        let request = Request {
            offer: offer(2),
            source: flow.local,
            destination: service,
            mtu: Mtu::MAX,
            ack_timeout: 14,
            retries: 6,
            traffic_class: 0,
            reliable_connected: true,
        };
        let active = network.engines[0].cm.connect(flow, request, network.now);
        let passive = loop {
            assert!(network.step());
            if let Some((id, ..)) = network.engines[1].cm.next_request(service, network.now) {
                break id;
            }
        };
        if rng.bool() {
            assert!(network.engines[1].cm.accept(passive, offer(3), network.now));
            assert!(matches!(
                event_at(&mut network, 0),
                SessionEvent::Replied(Offer { number: 3, .. })
            ));
            network.engines[0].cm.confirm(active);
            assert_eq!(event_at(&mut network, 1), SessionEvent::Established);
            let closer = rng.usize(..2);
            network.engines[closer].cm.disconnect([active, passive][closer], network.now);
            assert_eq!(event_at(&mut network, closer), SessionEvent::Disconnected);
        } else {
            network.engines[1].cm.reject(passive, RejectReason::CONSUMER, b"no");
            let SessionEvent::Rejected(RejectReason::CONSUMER, data) = event_at(&mut network, 0)
            else {
                panic!("not rejected");
            };
            assert!(data.starts_with(b"no"));
        }
        network.engines[0].cm.release(active, network.now);
        network.engines[1].cm.release(passive, network.now);
        while network.step() {}
        assert!(network.engines[1].cm.next_request(service, network.now).is_none());
        assert!(network.engines.iter().all(|engine| engine.cm.is_empty()));
    });
}

#[test]
fn strangers_that_outrun_the_answers_are_shed() {
    let mut network = Network::new(fastrand::Rng::with_seed(0), Faults::default());
    let (flow, handshakes) = (network.flow(0, 1), &mut network.engines[0].cm);
    let body = Body::Disconnect { number: 2 };
    let message = Message { transaction: 0, sender_id: 1, receiver_id: 2, body };
    let taken =
        (0..5000).filter(|_| handshakes.receive(&flow, message.clone(), network.now).is_ok());
    assert_eq!(taken.count(), 1024);
    while network.step() {}
    assert_eq!(network.sent, 1024);
    assert!(network.engines[0].cm.receive(&flow, message, network.now).is_ok());
}
