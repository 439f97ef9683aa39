//! An embedded listener. It binds the UDP port with its service's number, so that any number of
//! processes can listen on one host, and also port 4791 for standard peers if that is free.

use std::net::SocketAddr;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;

use super::DEVICE_NAME;
use super::activation::Agreement;
use super::cm_id::{CmId, Session};
use super::device::GUID;
use super::queue_pair::{ActiveLink, QueuePair};
use super::udp::{CmChannel, UdpPort};
use crate::error::{Error, ErrorKind, Result};
use crate::host::{self, RouteProbe};
use crate::log;
use crate::provider::api::{self, RequestDetails};
use crate::transport::Flow;
use crate::wire::cm::{Offer, RejectReason, Request};
use crate::wire::extensions::Extensions;
use crate::wire::roce::{ROCE_PORT, path_mtu};

/// One call rejects at most this many requests, so that a flood cannot keep the caller's thread.
const MAX_REFUSALS: usize = 16;

pub(crate) struct Listener {
    address: SocketAddr,
    ports: Vec<Arc<UdpPort>>,
    channel: Arc<CmChannel>,
}

impl Listener {
    pub(super) fn bind(address: SocketAddr, backlog: usize) -> Result<Self> {
        let failed = |error| Error::os(format_args!("listen on {address}"), error);
        let own = UdpPort::for_service(address).map_err(failed)?;
        let mut listener =
            Self { address: own.address(), ports: Vec::new(), channel: CmChannel::new()? };
        if !listener.serve_on(own, backlog) {
            return Err(failed(std::io::Error::from_raw_os_error(libc::EADDRINUSE)));
        }
        // No standard peer reaches loopback.
        if !address.ip().is_loopback() && listener.address.port() != ROCE_PORT {
            match UdpPort::all_standard(address) {
                Ok(ports) => {
                    ports.into_iter().for_each(|port| _ = listener.serve_on(port, backlog))
                }
                Err(error) => {
                    log::warn!(%address, %error, "only embedded peers reach the embedded listener")
                }
            }
        }
        Ok(listener)
    }

    /// Returns false if the service is taken on that port.
    fn serve_on(&mut self, port: Arc<UdpPort>, backlog: usize) -> bool {
        let is_ours = port.cm.run(|shard, _| {
            if shard.channels.is_handed_over {
                return false;
            }
            shard.channels.listeners.entry(self.service()).or_insert_with(|| self.channel.clone());
            shard.engine.cm.listen(self.service(), backlog)
        });
        self.ports.extend(is_ours.then_some(port));
        is_ours
    }

    /// The address without an IPv6 scope, as requests name it.
    fn service(&self) -> SocketAddr {
        SocketAddr::new(self.address.ip(), self.address.port())
    }

    /// Returns the next request whose MTU the route back can carry, and rejects those before it.
    fn next_usable(&self) -> Option<(ConnectRequest, RequestDetails)> {
        let next = |port: &Arc<UdpPort>| {
            let request =
                port.cm.run(|shard, now| shard.engine.cm.next_request(self.service(), now));
            request.map(|(id, flow, request)| ConnectRequest {
                session: Session { port: port.clone(), id, flow },
                request,
            })
        };
        for _ in 0..MAX_REFUSALS {
            let pending = self.ports.iter().find_map(next)?;
            let ConnectRequest { session: Session { flow, .. }, request } = &pending;
            let mut peer = flow.remote;
            peer.set_port(request.source.port());
            // The route back may depend on the source address, by a rule of policy routing.
            let route = RouteProbe::with_source(Some(flow.local.ip()), flow.remote);
            let mtu = route.and_then(|route| path_mtu(route.ip_mtu(), peer.ip()));
            match mtu {
                Ok(mtu) if mtu >= request.mtu => {
                    let local = SocketAddr::new(flow.local.ip(), self.address.port());
                    let (device, private_data) =
                        (DEVICE_NAME.to_owned(), request.offer.private_data.clone());
                    return Some((
                        pending,
                        RequestDetails { device, port: 1, local, peer, private_data },
                    ));
                }
                Ok(mtu) => {
                    log::info!(%peer, asked = %request.mtu, %mtu, "request rejected for its MTU");
                    pending.refuse(RejectReason::INVALID_MTU, &[]);
                }
                Err(error) => log::warn!(%peer, %error, "request rejected"),
            }
        }
        self.channel.ready.signal();
        None
    }
}

impl api::Listener for Listener {
    type Request = ConnectRequest;

    fn next_request(&self) -> Result<Option<(ConnectRequest, RequestDetails)>> {
        // A request that arrives just before the descriptor is cleared must leave it readable.
        Ok(self.next_usable().or_else(|| {
            self.channel.ready.clear();
            self.next_usable().inspect(|_| self.channel.ready.signal())
        }))
    }

    fn local_addr(&self) -> SocketAddr {
        self.address
    }

    fn descriptor(&self) -> BorrowedFd<'_> {
        self.channel.ready.as_fd()
    }
}

impl Drop for Listener {
    fn drop(&mut self) {
        for port in &self.ports {
            port.cm.run(|shard, now| {
                shard.channels.listeners.remove(&self.service());
                shard.engine.cm.unlisten(self.service(), now);
            });
        }
        self.ports.first().inspect(|own| own.offer_to_successor());
    }
}

pub(crate) struct ConnectRequest {
    session: Session,
    request: Request,
}

impl ConnectRequest {
    fn refuse(self, reason: RejectReason, private_data: &[u8]) {
        let Session { port, id, .. } = &self.session;
        port.cm.run(|shard, _| shard.engine.cm.reject(*id, reason, private_data));
    }
}

impl api::ConnectRequest for ConnectRequest {
    type Id = CmId;

    fn accept(self, pair: &Arc<QueuePair>, private_data: &[u8]) -> Result<CmId> {
        let Self { session, request: Request { offer: theirs, mtu, source, destination, .. } } =
            self;
        let channel = CmChannel::new()?;
        let traffic_class = pair.options.traffic_class.unwrap_or(session.flow.traffic_class);
        let agreement = Agreement {
            flow: Flow { traffic_class, ..session.flow },
            remote_number: theirs.number,
            remote_first_psn: theirs.first_psn,
            is_managed: true,
            mtu,
            peer_read_depth: theirs.reads_served,
            peer: theirs.extensions,
            peer_rendezvous: theirs.rendezvous,
        };
        // A peer that offers nothing hears of nothing.
        let extensions = match theirs.extensions == Extensions::default() {
            true => Extensions::default(),
            false => {
                Extensions { features: theirs.extensions.features, ..session.port.extensions() }
            }
        };
        let rendezvous = match theirs.rendezvous {
            Some(_) if host::is_own(session.flow.remote) => pair.offer(),
            _ => {
                pair.explain_udp("the peer is on another host, or does not offer shared memory");
                None
            }
        };
        pair.activate(&session.port, agreement)?;
        let offer = Offer {
            guid: *GUID,
            number: pair.number,
            first_psn: pair.first_psn,
            reads_served: theirs.reads_issued.min(pair.read_depth()),
            reads_issued: theirs.reads_served.min(pair.read_depth()),
            private_data: private_data.to_vec(),
            extensions: Extensions { socket_index: pair.socket_index(), ..extensions },
            rendezvous: rendezvous.filter(|_| !matches!(pair.link.get(), Some(ActiveLink::Udp(_)))),
        };
        let is_wanted = session.port.cm.run(|shard, now| {
            shard.channels.sessions.insert(session.id, channel.clone());
            shard.engine.cm.accept(session.id, offer, now)
        });
        if !is_wanted {
            let message = format!("{source} gave up before its request was accepted");
            return Err(Error::new(ErrorKind::Disconnected, message));
        }
        let id = CmId::accepted(session, channel, destination.port(), source);
        id.hear_of_loss(pair);
        Ok(id)
    }

    fn reject(self, private_data: &[u8]) -> Result<()> {
        self.refuse(RejectReason::CONSUMER, private_data);
        Ok(())
    }
}
