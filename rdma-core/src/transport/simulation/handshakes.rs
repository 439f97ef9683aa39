//! Whatever the link does, the two ends agree on how a handshake went, and then forget it.

use std::net::SocketAddr;

use super::for_each_seed;
use super::network::{Faults, Network};
use crate::address::{Guid, Mtu};
use crate::transport::{ManagerEvent, SessionEvent};
use crate::wire::cm::{Body, Message, Offer, RejectReason, Rejected, Request};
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

fn request(source: SocketAddr, destination: SocketAddr) -> Request {
    Request {
        offer: offer(2),
        source,
        destination,
        mtu: Mtu::MAX,
        ack_timeout: 14,
        retries: 6,
        traffic_class: 0,
        reliable_connected: true,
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
        let active = network.engines[0].cm.connect(flow, request(flow.local, service), network.now);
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
fn connectors_on_one_host_that_draw_the_same_id_are_told_apart() {
    let mut network = Network::new(fastrand::Rng::with_seed(0), Faults::default());
    let (flow, now, manager) = (network.flow(1, 0), network.now, &mut network.engines[1].cm);
    assert!(manager.listen(flow.local, 8));
    let mut receive = |transaction, body| {
        let message = Message { transaction, sender_id: 7, receiver_id: 0, body };
        manager.receive(&flow, message, now).unwrap();
    };
    // Each of three connectors repeats its request, and then the second gives up.
    for port in [1, 2, 3, 1, 2, 3] {
        let source = SocketAddr::new(flow.remote.ip(), port);
        receive(port.into(), Body::Request(request(source, flow.local)));
    }
    let (rejected, reason) = (Rejected::Nothing, RejectReason::TIMEOUT);
    receive(2, Body::Reject { rejected, reason, info: 0, private_data: Vec::new() });

    let waiting = std::iter::from_fn(|| manager.next_request(flow.local, now));
    assert_eq!(Vec::from_iter(waiting.map(|(.., request)| request.source.port())), [1, 3]);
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
