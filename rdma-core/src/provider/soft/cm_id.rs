//! An embedded connection's handshake.
//!
//! A connector first asks the UDP port with the service's number, where an embedded listener is.
//! If that port is closed or silent, it also asks port 4791, where a standard peer is.

use std::io;
use std::net::SocketAddr;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::{Arc, Mutex};

use super::QueuePair;
use super::device::{GUID, path_mtu};
use super::queue_pair::{Agreement, standard_adapter};
use super::udp::{Adapter, Mailbox};
use crate::address::Mtu;
use crate::error::{Error, Result};
use crate::host::RouteProbe;
use crate::log;
use crate::provider::api::CmEvent;
use crate::provider::api::cm::{
    is_about_mtu, no_answer, nobody_listens, rejection, unreachable_host,
};
use crate::sync::lock;
use crate::transport::{Flow, LinkNews, trim};
use crate::wire::cm::{Offer, RejectReason, Request};
use crate::wire::roce::ROCE_PORT;

/// A session in an engine. Dropping it ends the session, and tells the peer.
pub(super) struct Session {
    pub adapter: Arc<Adapter>,
    pub id: u32,
    pub flow: Flow,
}

impl Drop for Session {
    fn drop(&mut self) {
        self.adapter.with(|station, now| {
            station.links.remove(&self.id);
            trim(&mut station.links);
            station.engine.handshakes.abandon(self.id, now);
        });
    }
}

struct State {
    /// Two only while both ports are being asked.
    sessions: Vec<Session>,
    /// What is being asked, until the peer has replied.
    request: Option<Request>,
    may_try_standard: bool,
}

pub(crate) struct Link {
    state: Mutex<State>,
    mailbox: Arc<Mailbox>,
    local: SocketAddr,
    peer: SocketAddr,
    /// Connections share UDP ports, so each reserves another to be told apart by.
    _source_port: Option<RouteProbe>,
}

impl Link {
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
                number: pair.number(),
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
        // The kernel's own stack is out of reach from its own host.
        let may_try_standard = local.ip() != peer.ip() && !peer.ip().is_loopback();
        let state = State { sessions: Vec::new(), request: Some(request), may_try_standard };
        let link = Self {
            state: Mutex::new(state),
            mailbox: Mailbox::new()?,
            local,
            peer,
            _source_port: Some(route),
        };
        link.ask(&mut lock(&link.state), pair.queue.own_adapter(local)?, peer.port());
        Ok(link)
    }

    pub(super) fn accepted(
        session: Session,
        mailbox: Arc<Mailbox>,
        port: u16,
        peer: SocketAddr,
    ) -> Self {
        let local = SocketAddr::new(session.flow.local.ip(), port);
        let state = State { sessions: vec![session], request: None, may_try_standard: false };
        Self { state: Mutex::new(state), mailbox, local, peer, _source_port: None }
    }

    fn ask(&self, state: &mut State, adapter: Arc<Adapter>, udp_port: u16) {
        let Some(request) = state.request.clone() else { return };
        let mut flow =
            Flow { local: self.local, remote: self.peer, traffic_class: request.traffic_class };
        flow.local.set_port(adapter.address().port());
        flow.remote.set_port(udp_port);
        let id = adapter.with(|station, now| {
            let id = station.engine.handshakes.connect(flow, request, now);
            station.links.insert(id, self.mailbox.clone());
            id
        });
        state.sessions.push(Session { adapter, id, flow });
    }

    fn ask_standard_port(&self, state: &mut State) -> Result<()> {
        if std::mem::take(&mut state.may_try_standard) {
            self.ask(state, standard_adapter(self.local)?, ROCE_PORT);
        }
        Ok(())
    }

    pub(super) fn local_addr(&self) -> SocketAddr {
        self.local
    }

    pub(super) fn descriptor(&self) -> BorrowedFd<'_> {
        self.mailbox.bell.as_fd()
    }

    pub(super) fn disconnect(&self) {
        for Session { adapter, id, .. } in &lock(&self.state).sessions {
            adapter.with(|station, now| station.engine.handshakes.disconnect(*id, now));
        }
    }

    pub(super) fn next_change(&self, pair: &QueuePair) -> Result<Option<CmEvent>> {
        let state = &mut *lock(&self.state);
        while let Some((id, news)) = self.mailbox.next() {
            let Some(index) = state.sessions.iter().position(|session| session.id == id) else {
                continue;
            };
            match news {
                LinkNews::Replied(offer) => {
                    return self.finish(state, index, pair, offer).map(Some);
                }
                LinkNews::Established => {
                    return Ok(Some(CmEvent::Established { private_data: Vec::new() }));
                }
                LinkNews::Disconnected => return Ok(Some(CmEvent::Disconnected)),
                LinkNews::Silent => {
                    if let Err(error) = self.ask_standard_port(state) {
                        log::warn!(peer = %self.peer, %error, "only an embedded peer can answer");
                    }
                }
                LinkNews::Undeliverable(libc::ECONNREFUSED)
                | LinkNews::Rejected(RejectReason::NO_SUCH_SERVICE, _) => {
                    self.turned_away(state, index)?
                }
                LinkNews::Rejected(reason, private_data) => {
                    if !is_about_mtu(reason, &private_data) || !self.lower_mtu(state, index) {
                        return Err(rejection(self.peer, reason, &private_data));
                    }
                }
                LinkNews::Undeliverable(code) => {
                    return Err(unreachable_host(self.peer, io::Error::from_raw_os_error(code)));
                }
                LinkNews::TimedOut => return Err(no_answer(self.peer)),
            }
        }
        Ok(None)
    }

    /// There is no such service on one of the ports.
    fn turned_away(&self, state: &mut State, index: usize) -> Result<()> {
        let asked = state.sessions.remove(index);
        self.ask_standard_port(state).map_err(|error| {
            let refused = nobody_listens(self.peer);
            Error::new(
                refused.kind(),
                format!("{refused} (only an embedded listener could be tried: {error})"),
            )
        })?;
        // A host that answers on the standard port has spoken for all of its services.
        let is_final = state.sessions.is_empty() || asked.flow.local.port() == ROCE_PORT;
        if is_final { Err(nobody_listens(self.peer)) } else { Ok(()) }
    }

    /// Asks again with the next smaller MTU, if there is one.
    fn lower_mtu(&self, state: &mut State, index: usize) -> bool {
        let Some(request) = &mut state.request else { return false };
        let Some(mtu) = Mtu::from_code(request.mtu.code() - 1) else { return false };
        request.mtu = mtu;
        let asked = state.sessions.swap_remove(index);
        state.sessions.clear();
        self.ask(state, asked.adapter.clone(), asked.flow.remote.port());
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
        let Session { adapter, id, flow } = &state.sessions[0];
        let agreement = Agreement {
            flow: *flow,
            remote_number: theirs.number,
            send_psn: theirs.first_psn,
            receive_psn: pair.first_psn,
            mtu: state.request.take().map_or(Mtu::MIN, |request| request.mtu),
            peer_reads: theirs.reads_served,
        };
        pair.join(adapter, agreement)?;
        adapter.with(|station, _| station.engine.handshakes.confirm(*id));
        Ok(CmEvent::Established { private_data: theirs.private_data })
    }
}
