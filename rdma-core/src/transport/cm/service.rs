//! The connection manager's listening side: services, and the requests that wait for them.

use std::collections::VecDeque;
use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr};
use std::time::Instant;

use super::{ConnectionManager, ManagerEvent, RequestKey, State};
use crate::transport::packet::Flow;
use crate::transport::stats::Counter;
use crate::wire::cm::{Body, Message, RejectReason, Rejected, Request};
use crate::wire::extensions::Features;
use crate::wire::roce::ROCE_PORT;

pub(super) struct Service {
    backlog: usize,
    waiting: VecDeque<(u32, Request)>,
}

impl ConnectionManager {
    /// Returns false if something listens on the service already.
    pub fn listen(&mut self, service: SocketAddr, backlog: usize) -> bool {
        let vacant = !self.services.contains_key(&service);
        self.services.entry(service).or_insert(Service { backlog, waiting: VecDeque::new() });
        vacant
    }

    pub fn unlisten(&mut self, service: SocketAddr, now: Instant) {
        for (id, _) in
            self.services.remove(&service).into_iter().flat_map(|service| service.waiting)
        {
            self.reject(id, RejectReason::NO_SUCH_SERVICE, &[]);
            self.release(id, now);
        }
    }

    /// Takes the oldest waiting request. The caller then owns its session, and must
    /// [release](Self::release) it in the end.
    pub fn next_request(
        &mut self,
        service: SocketAddr,
        now: Instant,
    ) -> Option<(u32, Flow, Request)> {
        loop {
            let waiting = &mut self.services.get_mut(&service)?.waiting;
            let (id, request) = waiting.pop_front()?;
            waiting.shrink_to(2 * waiting.len().next_power_of_two());
            match self.sessions.get(&id) {
                Some(session) if session.state == State::RequestReceived => {
                    return Some((id, session.flow, request));
                }
                _ => self.release(id, now),
            }
        }
    }

    pub(super) fn receive_without_session(
        &mut self,
        arrival: &Flow,
        message: Message,
    ) -> Result<(), Counter> {
        let Message { transaction, sender_id, receiver_id, body } = message;
        let mut flow = *arrival;
        // An embedded peer is answered on the port that it sent from, and a standard one on 4791.
        let embedded = match &body {
            Body::Request(request) => request.offer.is_embedded(),
            _ => flow.local.port() != ROCE_PORT,
        };
        if !embedded {
            flow.remote.set_port(ROCE_PORT);
        }
        // As in Linux, the handshake's answers travel in the class that the request names.
        if let Body::Request(request) = &body {
            flow.traffic_class = request.traffic_class;
        }
        let reject =
            |rejected, reason| Body::Reject { rejected, reason, info: 0, private_data: Vec::new() };
        let (body, result) = match body {
            Body::Request(request) => match self.admit(flow, transaction, sender_id, request) {
                Ok(true) => return Ok(()),
                // With a receipt, an embedded peer keeps to this port, and does not try 4791.
                Ok(false) if embedded => (Body::Receipt, Err(Counter::Shed)),
                Ok(false) => return Err(Counter::Shed),
                Err(reason) => (reject(Rejected::Request, reason), Ok(())),
            },
            Body::Reply(_) => (reject(Rejected::Reply, RejectReason::STALE), Ok(())),
            Body::Disconnect { .. } => (Body::Disconnected, Ok(())),
            _ => return Ok(()),
        };
        let answer = Message { transaction, sender_id: receiver_id, receiver_id: sender_id, body };
        self.outgoing.push_back((flow, answer));
        result
    }

    /// Returns false if the backlog is full. As with TCP, nothing is kept, and the peer tries again.
    fn admit(
        &mut self,
        flow: Flow,
        transaction: u64,
        remote_id: u32,
        request: Request,
    ) -> Result<bool, RejectReason> {
        let port = request.destination.port();
        let service = [flow.local.ip(), Ipv4Addr::UNSPECIFIED.into(), Ipv6Addr::UNSPECIFIED.into()]
            .into_iter()
            .filter(|ip| ip.is_ipv6() || flow.local.is_ipv4())
            .map(|ip| SocketAddr::new(ip, port))
            .find(|service| self.services.contains_key(service))
            .ok_or(RejectReason::NO_SUCH_SERVICE)?;
        if !request.reliable_connected {
            return Err(RejectReason::INVALID_TRANSPORT);
        }
        let source = request.source;
        if request.offer.extensions.features.contains(Features::UNRESERVED_PORT)
            && self.by_source.range((source, 0)..=(source, u32::MAX)).next().is_some()
        {
            return Err(RejectReason::DUPLICATE);
        }
        if self.services.get(&service).is_some_and(|own| own.waiting.len() >= own.backlog) {
            return Ok(false);
        }
        let id = self.open(flow, State::RequestReceived);
        self.update(id, |session| {
            (session.transaction, session.remote_id) = (transaction, remote_id);
            (session.remote_number, session.source) = (request.offer.number, Some(source));
        });
        self.by_source.insert((source, id));
        self.by_peer.insert(RequestKey { host: flow.remote.ip(), id: remote_id, transaction }, id);
        self.services.entry(service).and_modify(|service| service.waiting.push_back((id, request)));
        self.events.push(ManagerEvent::Requested(service));
        Ok(true)
    }
}
