//! Whatever the link does, the two ends agree on how a handshake went, and then forget it.

use super::for_each_seed;
use super::network::{Faults, Network};
use crate::address::{Guid, Mtu};
use crate::transport::{EMBEDDED_GUID_PREFIX, LinkNews, News};
use crate::wire::cm::{Body, Message, Offer, RejectReason, Request};

fn offer(number: u32) -> Offer {
    let guid = Guid::new(u64::from(EMBEDDED_GUID_PREFIX) << 32);
    Offer { guid, number, first_psn: 1, reads_served: 1, reads_issued: 1, private_data: Vec::new() }
}

/// Runs until `end` hears something about a session.
fn news_at(network: &mut Network, end: usize) -> LinkNews {
    loop {
        let news = &mut network.engines[end].handshakes.news;
        news.retain(|news| matches!(news, News::Link(_, news) if *news != LinkNews::Silent));
        if let Some(News::Link(_, news)) = (!news.is_empty()).then(|| news.remove(0)) {
            return news;
        }
        assert!(network.step() || !network.engines[end].handshakes.news.is_empty(), "no news");
    }
}

#[test]
fn one_request_makes_one_connection_or_one_rejection() {
    for_each_seed(500, |mut rng| {
        let mut network = Network::new(rng.fork(), Faults::random(&mut rng));
        let (flow, service) = (network.flows[0], network.flows[0].remote);
        assert!(network.engines[1].handshakes.listen(service, 4));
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
        let active = network.engines[0].handshakes.connect(flow, request, network.now);
        let passive = loop {
            assert!(network.step());
            if let Some((id, ..)) = network.engines[1].handshakes.next_request(service, network.now)
            {
                break id;
            }
        };
        if rng.bool() {
            assert!(network.engines[1].handshakes.accept(passive, offer(3), network.now));
            assert!(matches!(news_at(&mut network, 0), LinkNews::Replied(Offer { number: 3, .. })));
            network.engines[0].handshakes.confirm(active);
            assert_eq!(news_at(&mut network, 1), LinkNews::Established);
            let closer = rng.usize(..2);
            network.engines[closer].handshakes.disconnect([active, passive][closer], network.now);
            assert_eq!(news_at(&mut network, closer), LinkNews::Disconnected);
        } else {
            network.engines[1].handshakes.reject(passive, RejectReason::CONSUMER, b"no");
            let LinkNews::Rejected(RejectReason::CONSUMER, data) = news_at(&mut network, 0) else {
                panic!("not rejected");
            };
            assert!(data.starts_with(b"no"));
        }
        network.engines[0].handshakes.abandon(active, network.now);
        network.engines[1].handshakes.abandon(passive, network.now);
        while network.step() {}
        assert!(network.engines[1].handshakes.next_request(service, network.now).is_none());
        assert!(network.engines.iter().all(|engine| engine.handshakes.is_empty()));
    });
}

#[test]
fn strangers_that_outrun_the_answers_are_shed() {
    let mut network = Network::new(fastrand::Rng::with_seed(0), Faults::default());
    let (flow, handshakes) = (network.flows[0], &mut network.engines[0].handshakes);
    let body = Body::Disconnect { number: 2 };
    let message = Message { transaction: 0, sender_id: 1, receiver_id: 2, body };
    let taken =
        (0..5000).filter(|_| handshakes.receive(&flow, message.clone(), network.now).is_ok());
    assert_eq!(taken.count(), 1024);
    while network.step() {}
    assert_eq!(network.sent, 1024);
    assert!(network.engines[0].handshakes.receive(&flow, message, network.now).is_ok());
}
