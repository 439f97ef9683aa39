//! An embedded listener. It binds the UDP port with its service's number, so that any number of
//! processes can listen on one host, and also port 4791 for standard peers if that is free.

use std::net::SocketAddr;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;

use super::cm_id::Session;
use super::device::{GUID, path_mtu};
use super::queue_pair::{Agreement, standard_adapter};
use super::udp::{Adapter, EventFd, Mailbox};
use super::{Link, QueuePair};
use crate::device::Device;
use crate::error::{Error, ErrorKind, Result};
use crate::host::RouteProbe;
use crate::log;
use crate::provider::api::RequestDetails;
use crate::transport::Flow;
use crate::wire::cm::{Offer, RejectReason, Request};
use crate::wire::roce::ROCE_PORT;

/// Requests rejected in one call, so that a flood of them cannot keep the caller's thread.
const MAX_REFUSALS: usize = 16;

pub(crate) struct Listener {
    address: SocketAddr,
    adapters: Vec<Arc<Adapter>>,
    bell: Arc<EventFd>,
}

impl Listener {
    pub(super) fn bind(address: SocketAddr, backlog: usize) -> Result<Self> {
        let failed = |error| Error::os(format_args!("listen on {address}"), error);
        let own = Adapter::at(address).map_err(failed)?;
        let mut listener =
            Self { address: own.address(), adapters: Vec::new(), bell: Arc::new(EventFd::new()?) };
        if !listener.serve_on(own, backlog) {
            return Err(failed(std::io::Error::from_raw_os_error(libc::EADDRINUSE)));
        }
        // No standard peer reaches loopback.
        if !address.ip().is_loopback() && listener.address.port() != ROCE_PORT {
            match standard_adapter(address) {
                Ok(adapter) => _ = listener.serve_on(adapter, backlog),
                Err(error) => {
                    log::warn!(%address, %error, "only embedded peers reach the embedded listener")
                }
            }
        }
        Ok(listener)
    }

    fn serve_on(&mut self, adapter: Arc<Adapter>, backlog: usize) -> bool {
        let is_ours = adapter.with(|station, _| {
            station.listeners.entry(self.service()).or_insert_with(|| self.bell.clone());
            station.engine.handshakes.listen(self.service(), backlog)
        });
        self.adapters.extend(is_ours.then_some(adapter));
        is_ours
    }

    /// The address without an IPv6 scope, as requests name it.
    fn service(&self) -> SocketAddr {
        SocketAddr::new(self.address.ip(), self.address.port())
    }

    pub(super) fn local_addr(&self) -> SocketAddr {
        self.address
    }

    pub(super) fn descriptor(&self) -> BorrowedFd<'_> {
        self.bell.as_fd()
    }

    pub(super) fn next_request(&self) -> Option<(Incoming, RequestDetails)> {
        // Cleared only when there seems to be nothing, and then looked at again.
        self.next_usable().or_else(|| {
            self.bell.clear();
            self.next_usable().inspect(|_| self.bell.signal())
        })
    }

    fn next_usable(&self) -> Option<(Incoming, RequestDetails)> {
        let next = |adapter: &Arc<Adapter>| {
            let request = adapter
                .with(|station, now| station.engine.handshakes.next_request(self.service(), now));
            request.map(|(id, flow, request)| Incoming {
                session: Session { adapter: adapter.clone(), id, flow },
                request,
            })
        };
        for _ in 0..MAX_REFUSALS {
            let incoming = self.adapters.iter().find_map(next)?;
            let Incoming { session: Session { flow, .. }, request } = &incoming;
            let mut peer = flow.remote;
            peer.set_port(request.source.port());
            let mtu =
                RouteProbe::new(flow.remote).and_then(|route| path_mtu(route.ip_mtu()?, peer.ip()));
            match mtu {
                Ok(mtu) if mtu >= request.mtu => {
                    let local = SocketAddr::new(flow.local.ip(), self.address.port());
                    let (device, private_data) =
                        (Device::SOFT.to_owned(), request.offer.private_data.clone());
                    return Some((
                        incoming,
                        RequestDetails { device, port: 1, local, peer, private_data },
                    ));
                }
                Ok(mtu) => {
                    log::info!(%peer, asked = %request.mtu, %mtu, "request rejected for its MTU");
                    incoming.refuse(RejectReason::INVALID_MTU, &[]);
                }
                Err(error) => log::warn!(%peer, %error, "request rejected"),
            }
        }
        self.bell.signal();
        None
    }
}

impl Drop for Listener {
    fn drop(&mut self) {
        for adapter in &self.adapters {
            adapter.with(|station, now| {
                station.listeners.remove(&self.service());
                station.engine.handshakes.unlisten(self.service(), now);
            });
        }
    }
}

pub(crate) struct Incoming {
    session: Session,
    request: Request,
}

impl Incoming {
    pub(super) fn accept(self, pair: &QueuePair, private_data: &[u8]) -> Result<Link> {
        let Self { session, request: Request { offer: theirs, mtu, source, destination, .. } } =
            self;
        let mailbox = Mailbox::new()?;
        let traffic_class = pair.options.traffic_class.unwrap_or(session.flow.traffic_class);
        let agreement = Agreement {
            flow: Flow { traffic_class, ..session.flow },
            remote_number: theirs.number,
            send_psn: theirs.first_psn,
            receive_psn: pair.first_psn,
            mtu,
            peer_reads: theirs.reads_served,
        };
        pair.join(&session.adapter, agreement)?;
        let offer = Offer {
            guid: *GUID,
            number: pair.number(),
            first_psn: pair.first_psn,
            reads_served: theirs.reads_issued.min(pair.read_depth()),
            reads_issued: theirs.reads_served.min(pair.read_depth()),
            private_data: private_data.to_vec(),
        };
        let is_wanted = session.adapter.with(|station, now| {
            station.links.insert(session.id, mailbox.clone());
            station.engine.handshakes.accept(session.id, offer, now)
        });
        if !is_wanted {
            let message = format!("{source} gave up before its request was accepted");
            return Err(Error::new(ErrorKind::Disconnected, message));
        }
        Ok(Link::accepted(session, mailbox, destination.port(), source))
    }

    pub(super) fn reject(self, private_data: &[u8]) -> Result<()> {
        self.refuse(RejectReason::CONSUMER, private_data);
        Ok(())
    }

    fn refuse(self, reason: RejectReason, private_data: &[u8]) {
        let Session { adapter, id, .. } = &self.session;
        adapter.with(|station, _| station.engine.handshakes.reject(*id, reason, private_data));
    }
}
