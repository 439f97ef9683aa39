//! An embedded connection's handshake.
//!
//! A connector first asks the UDP port with the service's number, where an embedded listener is.
//! If that port is closed or silent, it also asks port 4791, where a standard peer is.

use std::io;
use std::net::SocketAddr;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::{Arc, Mutex};

use super::device::GUID;
use super::queue_pair::{Agreement, QueuePair};
use super::udp::{CmChannel, UdpPort};
use crate::address::Mtu;
use crate::error::{Error, Result};
use crate::host::RouteProbe;
use crate::log;
use crate::provider::api::cm::{
    is_about_mtu, no_answer, nobody_listens, rejection, unreachable_host,
};
use crate::provider::api::{self, CmEvent};
use crate::sync::lock;
use crate::transport::{Flow, SessionEvent, shrink_if_sparse};
use crate::wire::cm::{Offer, RejectReason, Request};
use crate::wire::roce::{ROCE_PORT, path_mtu};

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

struct State {
    /// There is one session, or two while both of the peer's ports are being tried.
    sessions: Vec<Session>,
    /// The request that is being sent, until the peer has replied.
    request: Option<Request>,
    may_try_standard: bool,
}

pub(crate) struct CmId {
    state: Mutex<State>,
    channel: Arc<CmChannel>,
    local: SocketAddr,
    peer: SocketAddr,
    /// Connections share their UDP port, so each reserves a further port number as its local
    /// address, by which the peer can tell them apart.
    _source_port: Option<RouteProbe>,
}

impl CmId {
    pub(super) fn connect(
        local: SocketAddr,
        peer: SocketAddr,
        pair: &QueuePair,
        private_data: &[u8],
    ) -> Result<Self> {
        let route = RouteProbe::with_source(Some(local.ip()), peer)?;
        let local = route.local;
        let request = Request {
            offer: Offer {
                guid: *GUID,
                number: pair.number,
                first_psn: pair.first_psn,
                reads_served: pair.read_depth(),
                reads_issued: pair.read_depth(),
                private_data: private_data.to_vec(),
            },
            source: local,
            destination: peer,
            mtu: path_mtu(route.ip_mtu()?, peer.ip())?,
            ack_timeout: pair.options.ack_timeout_code(),
            retries: pair.options.retries(),
            traffic_class: pair.options.traffic_class.unwrap_or(0),
            reliable_connected: true,
        };
        // A UDP packet to this host never reaches its own adapter or Soft-RoCE.
        let may_try_standard = local.ip() != peer.ip() && !peer.ip().is_loopback();
        let state = State { sessions: Vec::new(), request: Some(request), may_try_standard };
        let id = Self {
            state: Mutex::new(state),
            channel: CmChannel::new()?,
            local,
            peer,
            _source_port: Some(route),
        };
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
        let state = State { sessions: vec![session], request: None, may_try_standard: false };
        Self { state: Mutex::new(state), channel, local, peer, _source_port: None }
    }

    fn send_request(&self, state: &mut State, port: Arc<UdpPort>, udp_port: u16) {
        let Some(request) = state.request.clone() else { return };
        let mut flow =
            Flow { local: self.local, remote: self.peer, traffic_class: request.traffic_class };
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
        // A host that answers on the standard port has answered for all of its services.
        let is_final = state.sessions.is_empty() || tried.flow.local.port() == ROCE_PORT;
        if is_final { Err(nobody_listens(self.peer)) } else { Ok(()) }
    }

    /// Sends the request again with the next smaller MTU. Returns false if there is none.
    fn lower_mtu(&self, state: &mut State, index: usize) -> bool {
        let Some(request) = &mut state.request else { return false };
        let Some(mtu) = Mtu::from_code(request.mtu.code() - 1) else { return false };
        request.mtu = mtu;
        let tried = state.sessions.swap_remove(index);
        state.sessions.clear();
        self.send_request(state, tried.port.clone(), tried.flow.remote.port());
        true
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
            send_psn: theirs.first_psn,
            receive_psn: pair.first_psn,
            mtu: state.request.take().map_or(Mtu::MIN, |request| request.mtu),
            peer_read_depth: theirs.reads_served,
        };
        pair.activate(port, agreement)?;
        port.cm.run(|shard, _| shard.engine.cm.confirm(*id));
        Ok(CmEvent::Established { private_data: theirs.private_data })
    }
}

impl api::CmId for CmId {
    type Pair = QueuePair;

    fn local_addr(&self) -> SocketAddr {
        self.local
    }

    fn descriptor(&self) -> BorrowedFd<'_> {
        self.channel.ready.as_fd()
    }

    fn next_event(&self, pair: &QueuePair) -> Result<Option<CmEvent>> {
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
                    return Ok(Some(CmEvent::Established { private_data: Vec::new() }));
                }
                SessionEvent::Disconnected => return Ok(Some(CmEvent::Disconnected)),
                SessionEvent::Unanswered => {
                    if let Err(error) = self.try_standard_port(state) {
                        log::warn!(peer = %self.peer, %error, "only an embedded peer can answer");
                    }
                }
                SessionEvent::Undeliverable(libc::ECONNREFUSED)
                | SessionEvent::Rejected(RejectReason::NO_SUCH_SERVICE, _) => {
                    self.on_refused(state, index)?
                }
                SessionEvent::Rejected(reason, private_data) => {
                    if !is_about_mtu(reason, &private_data) || !self.lower_mtu(state, index) {
                        return Err(rejection(self.peer, reason, &private_data));
                    }
                }
                SessionEvent::Undeliverable(code) => {
                    return Err(unreachable_host(self.peer, io::Error::from_raw_os_error(code)));
                }
                SessionEvent::TimedOut => return Err(no_answer(self.peer)),
            }
        }
        Ok(None)
    }

    fn disconnect(&self) {
        for Session { port, id, .. } in &lock(&self.state).sessions {
            port.cm.run(|shard, now| shard.engine.cm.disconnect(*id, now));
        }
    }
}
