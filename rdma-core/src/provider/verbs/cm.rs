//! Listening and connecting through the kernel's connection manager.

use std::io;
use std::net::SocketAddr;
use std::os::fd::BorrowedFd;
use std::sync::Mutex;

use super::QueuePair;
use super::abi::*;
use super::cm_id::{Event, Id};
use crate::address::Mtu;
use crate::error::{Error, ErrorKind, Result};
use crate::log;
use crate::provider::api::cm::{
    MTU_TOO_LARGE, is_about_mtu, no_answer, nobody_listens, rejection, unreachable_host,
};
use crate::provider::api::{self, CmEvent, CmId as _, RequestDetails};
use crate::sync::lock;
use crate::wire::cm::RejectReason;

/// The adapter and port that serve one of this host's addresses.
pub(crate) fn adapter_at(local: SocketAddr) -> Result<(String, u8)> {
    let (id, ip) = (Id::new()?, local.ip());
    let unserved = || Error::new(ErrorKind::NoDevice, format!("no adapter serves {ip}"));
    match id.bind(local) {
        // The kernel binds loopback to any adapter, and then finds no route.
        Ok(()) => id.device().filter(|_| !ip.is_loopback()).ok_or_else(unserved),
        Err(error) if error.raw_os_error() == Some(libc::ENODEV) => Err(unserved()),
        Err(error) => Err(Error::os(format_args!("bind an adapter to {ip}"), error)),
    }
}

fn device_removed() -> Error {
    Error::new(ErrorKind::DeviceLost, "the RDMA device was removed")
}

pub(crate) struct Listener {
    id: Id,
    address: SocketAddr,
}

impl Listener {
    pub fn bind(address: SocketAddr, backlog: usize) -> Result<Self> {
        let id = Id::new()?;
        (id.bind(address).and_then(|()| id.listen(backlog)))
            .map_err(|error| Error::os(format_args!("listen on {address}"), error))?;
        Ok(Self { address: id.addresses()[0].unwrap_or(address), id })
    }
}

impl api::Listener for Listener {
    type Request = ConnectRequest;

    fn local_addr(&self) -> SocketAddr {
        self.address
    }

    fn descriptor(&self) -> BorrowedFd<'_> {
        self.id.descriptor()
    }

    fn next_request(&self) -> Result<Option<(ConnectRequest, RequestDetails)>> {
        let failed = |error| Error::os(format_args!("take requests on {}", self.address), error);
        while let Some(Event { kind, private_data, reads, child, .. }) =
            self.id.next_event().map_err(failed)?
        {
            match child {
                Some(Ok(id)) if id.exceeds_port_mtu() => {
                    log::info!(peer = ?id.addresses()[1], "request rejected for its MTU");
                    let _ = id.reject(MTU_TOO_LARGE);
                }
                Some(Ok(id)) => {
                    if let (Some((device, port)), [Some(local), Some(peer)]) =
                        (id.device(), id.addresses())
                    {
                        let details = RequestDetails { device, port, local, peer, private_data };
                        return Ok(Some((ConnectRequest { id, reads, peer }, details)));
                    }
                }
                Some(Err(error)) => log::warn!(%error, "request rejected"),
                None if kind == RDMA_CM_EVENT_DEVICE_REMOVAL => return Err(device_removed()),
                None => {}
            }
        }
        Ok(None)
    }
}

pub(crate) struct ConnectRequest {
    id: Id,
    reads: (u8, u8),
    peer: SocketAddr,
}

impl api::ConnectRequest for ConnectRequest {
    type Id = CmId;

    fn accept(self, pair: &QueuePair, private_data: &[u8]) -> Result<CmId> {
        let this = CmId { id: self.id, peer: self.peer, request: None };
        let reads = this.bring_up(pair, self.reads)?;
        this.step("accept", this.id.propose(true, pair, reads, private_data))?;
        Ok(this)
    }

    fn reject(self, private_data: &[u8]) -> Result<()> {
        (self.id.reject(private_data))
            .map_err(|error| Error::os(format_args!("reject {}", self.peer), error))
    }
}

pub(crate) struct CmId {
    id: Id,
    peer: SocketAddr,
    /// What this end asks for. It is `None` on the accepting side.
    request: Option<Request>,
}

/// What the connecting side asks for, once the address is resolved.
struct Request {
    private_data: Vec<u8>,
    /// A path that replaces the kernel's route, after the peer has refused that route's MTU.
    path: Mutex<Option<ibv_path_data>>,
}

impl CmId {
    pub fn connect(
        local: SocketAddr,
        peer: SocketAddr,
        pair: &QueuePair,
        data: &[u8],
    ) -> Result<Self> {
        let request = Some(Request { private_data: data.to_vec(), path: Mutex::default() });
        let this = Self { id: Id::new()?, peer, request };
        this.begin(local, pair)?;
        Ok(this)
    }

    fn begin(&self, local: SocketAddr, pair: &QueuePair) -> Result<()> {
        // The request carries the timeout to the peer's queue pair.
        let timeout = pair.options.ack_timeout_code();
        self.step("connect to", self.id.set_option(RDMA_OPTION_ID_ACK_TIMEOUT, timeout))?;
        // The kernel derives the service level from the class when it resolves the route.
        if let Some(class) = pair.options.traffic_class {
            self.step(
                "set the traffic class towards",
                self.id.set_option(RDMA_OPTION_ID_TOS, class),
            )?;
        }
        self.step("resolve", self.id.resolve_address(local, self.peer))
    }

    /// Asks again with the next smaller MTU.
    fn lower_mtu(&self, request: &Request, pair: &QueuePair) -> Result<()> {
        let path = self.id.path().filter(|path| path.mtu > Mtu::MIN.code());
        let path = path.ok_or_else(|| rejection(self.peer, RejectReason::INVALID_MTU, &[]))?;
        *lock(&request.path) = Some(ibv_path_data { mtu: path.mtu - 1, ..path });
        let mut local = self.local_addr();
        local.set_port(0);
        self.step("connect to", self.id.renew())?;
        self.begin(local, pair)
    }

    fn check(&self, event: &Event) -> Result<()> {
        let code = event.status.saturating_abs();
        Err(match event.kind {
            RDMA_CM_EVENT_REJECTED if event.status == -libc::ECONNREFUSED => {
                nobody_listens(self.peer)
            }
            RDMA_CM_EVENT_REJECTED => {
                rejection(self.peer, RejectReason(code as u16), &event.private_data)
            }
            RDMA_CM_EVENT_UNREACHABLE => no_answer(self.peer),
            RDMA_CM_EVENT_ADDR_ERROR | RDMA_CM_EVENT_ROUTE_ERROR | RDMA_CM_EVENT_CONNECT_ERROR => {
                unreachable_host(self.peer, io::Error::from_raw_os_error(code))
            }
            RDMA_CM_EVENT_DEVICE_REMOVAL => device_removed(),
            _ => return Ok(()),
        })
    }

    /// Takes the queue pair to RTS along the connection's path. `reads` is how many the peer asks
    /// this end to serve, and lets it issue; the result is what this end agrees to.
    fn bring_up(&self, pair: &QueuePair, reads: (u8, u8)) -> Result<(u8, u8)> {
        let reads = (reads.0.min(pair.read_depth()), reads.1.min(pair.read_depth()));
        for state in [IBV_QPS_INIT, IBV_QPS_RTR, IBV_QPS_RTS] {
            let (attributes, mask) = self.step("get the path to", self.id.attributes_for(state))?;
            let mut attributes = ibv_qp_attr {
                qp_access_flags: pair.device().remote_access(),
                max_dest_rd_atomic: reads.0,
                max_rd_atomic: reads.1,
                min_rnr_timer: pair.options.rnr_timer_code(),
                timeout: pair.options.ack_timeout_code(),
                retry_cnt: pair.options.retries(),
                rnr_retry: pair.options.rnr_retries(),
                ..attributes
            };
            // On the accepting side the kernel's path has the request's class, whatever the
            // listener's options say.
            if let Some(class) = pair.options.traffic_class {
                attributes.ah_attr.grh.traffic_class = class;
            }
            pair.modify(attributes, mask)?;
        }
        Ok(reads)
    }

    fn step<T>(&self, action: &str, result: io::Result<T>) -> Result<T> {
        result.map_err(|error| Error::os(format_args!("{action} {}", self.peer), error))
    }
}

impl api::CmId for CmId {
    type Pair = QueuePair;

    fn local_addr(&self) -> SocketAddr {
        self.id.addresses()[0].unwrap_or(([0; 4], 0).into())
    }

    fn descriptor(&self) -> BorrowedFd<'_> {
        self.id.descriptor()
    }

    fn disconnect(&self) {
        // The call fails when there is no connection yet, or none any more, and then nothing is
        // owed.
        let _ = self.id.disconnect();
    }

    fn next_event(&self, pair: &QueuePair) -> Result<Option<CmEvent>> {
        while let Some(event) = self.step("follow the connection to", self.id.next_event())? {
            match (event.kind, &self.request) {
                (RDMA_CM_EVENT_ADDR_RESOLVED, Some(request)) => {
                    let found = match *lock(&request.path) {
                        Some(path) => self.id.set_path(path),
                        None => self.id.resolve_route(),
                    };
                    self.step("find a route to", found)?
                }
                (RDMA_CM_EVENT_ROUTE_RESOLVED, Some(request)) => {
                    let reads = (pair.read_depth(), pair.read_depth());
                    let sent = self.id.propose(false, pair, reads, &request.private_data);
                    self.step("connect to", sent)?;
                }
                (RDMA_CM_EVENT_CONNECT_RESPONSE, _) => {
                    self.bring_up(pair, event.reads)?;
                    self.step("confirm the connection to", self.id.establish())?;
                    return Ok(Some(CmEvent::Established { private_data: event.private_data }));
                }
                (RDMA_CM_EVENT_ESTABLISHED, _) => {
                    return Ok(Some(CmEvent::Established { private_data: event.private_data }));
                }
                (RDMA_CM_EVENT_DISCONNECTED, _) => return Ok(Some(CmEvent::Disconnected)),
                (RDMA_CM_EVENT_REJECTED, Some(request))
                    if is_about_mtu(RejectReason(event.status as u16), &event.private_data) =>
                {
                    self.lower_mtu(request, pair)?
                }
                _ => self.check(&event)?,
            }
        }
        Ok(None)
    }
}
