//! An embedded connection's handshake.
//!
//! A connector first asks the UDP port with the service's number, where an embedded listener is.
//! If that port is closed, forbidden or silent, it also asks port 4791, where a standard peer is.

use std::io;
use std::net::SocketAddr;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::atomic::{AtomicU16, Ordering::Relaxed};
use std::sync::{Arc, Mutex};
use std::time::Instant;

use super::activation::Agreement;
use super::device::GUID;
use super::queue_pair::QueuePair;
use super::source_port::SourcePort;
use super::udp::{CmChannel, UdpPort};
use crate::address::Mtu;
use crate::error::{Error, Result};
use crate::host::{self, RouteProbe};
use crate::log;
use crate::provider::api::cm::{
    is_about_mtu, no_answer, nobody_listens, rejection, unreachable_host,
};
use crate::provider::api::{self, CmEvent};
use crate::sync::lock;
use crate::transport::{Flow, SessionEvent, shrink_if_sparse};
use crate::wire::cm::{Offer, RejectReason, Request};
use crate::wire::extensions::Extensions;
use crate::wire::roce::{ROCE_PORT, path_mtu};
use crate::work::{Status, WorkKind};

/// A connector whose port number another process on this host has given the listener tries this many
/// others.
const MAX_SOURCE_PORTS: u8 = 32;

/// A session in a port's connection manager. Dropping it ends the session, and tells the peer.
pub(super) struct Session {
    pub port: Arc<UdpPort>,
    pub id: u32,
    pub flow: Flow,
}

impl Drop for Session {
    fn drop(&mut self) {
        self.port.cm.run(|shard, now| {
            shard.channels.sessions.remove(&self.id);
            shrink_if_sparse(&mut shard.channels.sessions);
            shard.engine.cm.release(self.id, now);
        });
    }
}

#[derive(Default)]
struct State {
    /// There is one session, or two while both of the peer's ports are being tried.
    sessions: Vec<Session>,
    /// The request that is being sent, until the peer has replied.
    request: Option<Request>,
    may_try_standard: bool,
    may_change_port: bool,
    /// When the peer's standard port refused.
    refused_at: Option<Instant>,
    /// The port number in a connector's local address.
    source_port: Option<SourcePort>,
    source_ports_left: u8,
}

pub(crate) struct CmId {
    state: Mutex<State>,
    channel: Arc<CmChannel>,
    local: SocketAddr,
    /// The port of the local address, which can change until the peer has replied.
    local_port: AtomicU16,
    peer: SocketAddr,
}

impl CmId {
    pub(super) fn connect(
        local: SocketAddr,
        peer: SocketAddr,
        pair: &Arc<QueuePair>,
        private_data: &[u8],
    ) -> Result<Self> {
        let route = RouteProbe::with_source(Some(local.ip()), peer)?;
        let (mut local, source_port) = (route.local, SourcePort::draw()?);
        local.set_port(source_port.number());
        let request = Request {
            offer: Offer {
                guid: *GUID,
                number: pair.number,
                first_psn: pair.first_psn,
                reads_served: pair.read_depth(),
                reads_issued: pair.read_depth(),
                private_data: private_data.to_vec(),
                extensions: Extensions::default(),
                rendezvous: host::is_own(peer).then(|| pair.offer()).flatten(),
            },
            source: local,
            destination: peer,
            mtu: path_mtu(route.ip_mtu(), peer.ip())?,
            ack_timeout: pair.options.ack_timeout_code(),
            retries: pair.options.retries(),
            traffic_class: pair.options.traffic_class.unwrap_or(0),
            reliable_connected: true,
        };
        // A UDP packet to this host never reaches its own adapter or Soft-RoCE.
        let may_try_standard = local.ip() != peer.ip() && !peer.ip().is_loopback();
        drop(route);
        let state = State {
            sessions: Vec::new(),
            request: Some(request),
            may_try_standard,
            may_change_port: true,
            refused_at: None,
            source_port: Some(source_port),
            source_ports_left: MAX_SOURCE_PORTS,
        };
        let id = Self::new(state, CmChannel::new()?, local, peer);
        id.hear_of_loss(pair);
        id.send_request(&mut lock(&id.state), pair.queue.outgoing_port(local)?, peer.port());
        Ok(id)
    }

    pub(super) fn accepted(
        session: Session,
        channel: Arc<CmChannel>,
        port: u16,
        peer: SocketAddr,
    ) -> Self {
        let local = SocketAddr::new(session.flow.local.ip(), port);
        Self::new(State { sessions: vec![session], ..State::default() }, channel, local, peer)
    }

    fn new(state: State, channel: Arc<CmChannel>, local: SocketAddr, peer: SocketAddr) -> Self {
        Self { state: Mutex::new(state), channel, local, local_port: local.port().into(), peer }
    }

    /// Has the descriptor become readable if the queue pair's link through shared memory ends.
    pub(super) fn hear_of_loss(&self, pair: &QueuePair) {
        if pair.rendezvous().is_some() {
            let _ = pair.cm_channel.set(self.channel.clone());
        }
    }

    fn send_request(&self, state: &mut State, port: Arc<UdpPort>, udp_port: u16) {
        let Some(mut request) = state.request.clone() else { return };
        // Port 4791 may well be a standard peer's.
        if udp_port != ROCE_PORT {
            request.offer.extensions = port.extensions();
        } else {
            request.offer.rendezvous = None;
        }
        let mut flow =
            Flow { traffic_class: request.traffic_class, ..Flow::new(self.local, self.peer) };
        flow.local.set_port(port.address().port());
        flow.remote.set_port(udp_port);
        let id = port.cm.run(|shard, now| {
            let id = shard.engine.cm.connect(flow, request, now);
            shard.channels.sessions.insert(id, self.channel.clone());
            id
        });
        state.sessions.push(Session { port, id, flow });
    }

    fn try_standard_port(&self, state: &mut State) -> Result<()> {
        if std::mem::take(&mut state.may_try_standard) {
            self.send_request(state, UdpPort::standard(self.local)?, ROCE_PORT);
        }
        Ok(())
    }

    /// One of the peer's ports has said that it has no such service.
    fn on_refused(&self, state: &mut State, index: usize) -> Result<()> {
        let tried = state.sessions.remove(index);
        self.try_standard_port(state).map_err(|error| {
            let refused = nobody_listens(self.peer);
            Error::new(
                refused.kind(),
                format!("{refused} (only an embedded listener could be tried: {error})"),
            )
        })?;
        if tried.flow.remote.port() == ROCE_PORT {
            state.refused_at = Some(Instant::now());
        }
        if state.sessions.is_empty() { Err(nobody_listens(self.peer)) } else { Ok(()) }
    }

    /// The standard port may belong to another process than the service does, so its refusal counts
    /// only once the service's port has stayed silent for as long as a peer may.
    fn on_unanswered(&self, state: &mut State, pair: &QueuePair) -> Result<()> {
        if state.refused_at.is_some_and(|at| at.elapsed() >= pair.options.total_timeout()) {
            return Err(nobody_listens(self.peer));
        }
        if let Err(error) = self.try_standard_port(state) {
            log::warn!(peer = %self.peer, %error, "only an embedded peer can answer");
        }
        Ok(())
    }

    /// Sends the request again with the next smaller MTU. Returns false if there is none.
    fn lower_mtu(&self, state: &mut State, index: usize) -> bool {
        let Some(request) = &mut state.request else { return false };
        let Some(mtu) = Mtu::from_code(request.mtu.code() - 1) else { return false };
        request.mtu = mtu;
        self.ask_again(state, index);
        true
    }

    /// Sends the request again with another port number as this end's. Returns false if too many
    /// have been tried.
    fn change_source_port(&self, state: &mut State, index: usize) -> Result<bool> {
        let Some(request) = state.request.as_mut().filter(|_| state.source_ports_left > 0) else {
            return Ok(false);
        };
        let port = state.source_port.insert(SourcePort::draw()?).number();
        state.source_ports_left -= 1;
        request.source.set_port(port);
        self.local_port.store(port, Relaxed);
        self.ask_again(state, index);
        Ok(true)
    }

    fn ask_again(&self, state: &mut State, index: usize) {
        let tried = state.sessions.swap_remove(index);
        state.sessions.clear();
        self.send_request(state, tried.port.clone(), tried.flow.remote.port());
    }

    /// A process has the service's port, and no longer listens. It may have handed the port over to
    /// another, and then still gets all that comes from its old peers' ports, so this asks once more
    /// from a new one.
    fn on_no_service(&self, state: &mut State, index: usize, pair: &QueuePair) -> Result<()> {
        let is_service_port = state.sessions[index].flow.remote.port() != ROCE_PORT;
        if !(is_service_port && std::mem::take(&mut state.may_change_port)) {
            return self.on_refused(state, index);
        }
        let tried = state.sessions.remove(index);
        pair.queue.retire_outgoing_port(&tried.port);
        self.send_request(state, pair.queue.outgoing_port(self.local)?, self.peer.port());
        Ok(())
    }

    /// The network has refused a request for another reason than a closed port. A firewall does so
    /// for the ports that it has not opened, which says nothing about the other.
    fn on_unreachable(&self, state: &mut State, index: usize, code: i32) -> Result<()> {
        state.sessions.remove(index);
        if let Err(error) = self.try_standard_port(state) {
            log::debug!(peer = %self.peer, %error, "cannot try the standard port");
        }
        match state.sessions.is_empty() {
            true => Err(unreachable_host(self.peer, io::Error::from_raw_os_error(code))),
            false => Ok(()),
        }
    }

    fn finish(
        &self,
        state: &mut State,
        index: usize,
        pair: &QueuePair,
        theirs: Offer,
    ) -> Result<CmEvent> {
        state.sessions.swap(0, index);
        state.sessions.truncate(1);
        let Session { port, id, flow } = &state.sessions[0];
        let agreement = Agreement {
            flow: *flow,
            remote_number: theirs.number,
            remote_first_psn: theirs.first_psn,
            is_managed: true,
            mtu: state.request.take().map_or(Mtu::MIN, |request| request.mtu),
            peer_read_depth: theirs.reads_served,
            peer: theirs.extensions,
            peer_rendezvous: theirs.rendezvous,
        };
        pair.activate(port, agreement)?;
        port.cm.run(|shard, _| shard.engine.cm.confirm(*id));
        Ok(CmEvent::Established { private_data: theirs.private_data })
    }
}

impl api::CmId for CmId {
    type Pair = Arc<QueuePair>;

    fn local_addr(&self) -> SocketAddr {
        let mut local = self.local;
        local.set_port(self.local_port.load(Relaxed));
        local
    }

    fn descriptor(&self) -> BorrowedFd<'_> {
        self.channel.ready.as_fd()
    }

    fn next_event(&self, pair: &Arc<QueuePair>) -> Result<Option<CmEvent>> {
        let state = &mut *lock(&self.state);
        while let Some((id, event)) = self.channel.next() {
            let Some(index) = state.sessions.iter().position(|session| session.id == id) else {
                continue;
            };
            match event {
                SessionEvent::Replied(offer) => {
                    return self.finish(state, index, pair, offer).map(Some);
                }
                SessionEvent::Established => {
                    pair.catch_up();
                    return Ok(Some(CmEvent::Established { private_data: Vec::new() }));
                }
                SessionEvent::Disconnected => return Ok(Some(CmEvent::Disconnected)),
                SessionEvent::Unanswered => self.on_unanswered(state, pair)?,
                SessionEvent::Undeliverable(libc::ECONNREFUSED) => self.on_refused(state, index)?,
                SessionEvent::Rejected(RejectReason::NO_SUCH_SERVICE, _) => {
                    self.on_no_service(state, index, pair)?
                }
                SessionEvent::Rejected(RejectReason::DUPLICATE, _)
                    if self.change_source_port(state, index)? => {}
                SessionEvent::Rejected(reason, private_data) => {
                    if !is_about_mtu(reason, &private_data) || !self.lower_mtu(state, index) {
                        return Err(rejection(self.peer, reason, &private_data));
                    }
                }
                SessionEvent::Undeliverable(code) => self.on_unreachable(state, index, code)?,
                SessionEvent::TimedOut => return Err(no_answer(self.peer)),
            }
        }
        let explain = |&reason| Status::RETRY_EXCEEDED.explain(reason, WorkKind::Message);
        pair.loss.get().and_then(explain).map_or(Ok(None), Err)
    }

    fn disconnect(&self) {
        for Session { port, id, .. } in &lock(&self.state).sessions {
            port.cm.run(|shard, now| shard.engine.cm.disconnect(*id, now));
        }
    }
}
