//! A queue pair, and a connection's state changes.

#![allow(unsafe_code)]

use std::ptr::{self, NonNull};
use std::sync::{Arc, OnceLock};

use libc::c_int;
use zerocopy::FromZeros;

use super::abi::*;
use super::entries::FROM_DATAGRAM;
use super::frames::{self, Flow};
use super::{CompletionQueue, Device, Domain, ReceiveQueue};
use super::{addressing, created, locking_error, offered, post, status};
use crate::address::{Endpoint, Gid, LinkLayer, Mtu, Path};
use crate::description::{GidEntry, Port};
use crate::error::{Error, ErrorKind, Result};
use crate::host;
use crate::options::QueuePairOptions;
use crate::provider::api::{
    self, Device as _, FatalErrorHandler, FlushEvent, PostError, ReceiveQueue as _,
};
use crate::work::{Request, WorkId};

/// A connected, datagram or raw packet queue pair. Dropping it without `destroy` leaks it.
pub(crate) struct QueuePair {
    pub(super) raw: NonNull<ibv_qp>,
    pub(super) post_send: PostSend,
    pub(super) post_receive: PostRecv,
    pub(super) max_inline: usize,
    /// The bits that are set in the id of each receive: `FROM_DATAGRAM`, or none.
    pub(super) receive_mark: u64,
    pub(super) flows: Vec<Flow>,
    pub(super) options: QueuePairOptions,
    pub(super) number: u32,
    pub(super) port: u8,
    first_psn: u32,
    /// The GID and the MTU that peers have been told. The port's can change at any time.
    pub(super) advertised: OnceLock<(Gid, Mtu)>,
    /// A datagram queue pair's place in the port's partition table.
    pub(super) partition_index: u16,
    pub(super) domain: Arc<Domain>,
    queue: Arc<CompletionQueue>,
}

// SAFETY: libibverbs' calls are thread-safe.
unsafe impl Send for QueuePair {}
// SAFETY: as above.
unsafe impl Sync for QueuePair {}

impl QueuePair {
    pub fn connectable(
        domain: &Arc<Domain>,
        queue: &Arc<CompletionQueue>,
        options: &QueuePairOptions,
        shared: Option<&ReceiveQueue>,
    ) -> Result<Self> {
        domain.device.check_transport()?;
        domain.device.check_retries(options)?;
        let srq = shared.map_or(ptr::null_mut(), ReceiveQueue::as_shared);
        let kind = ibv_qp_init_attr_ex { qp_type: IBV_QPT_RC, srq, ..FromZeros::new_zeroed() };
        Self::create(domain, queue, options, kind, |pair| pair.initialise(0))
    }

    /// `kind` has the type, the shared receive queue and the creation flags. If `prepare` fails,
    /// the queue pair is destroyed.
    pub(super) fn create(
        domain: &Arc<Domain>,
        queue: &Arc<CompletionQueue>,
        options: &QueuePairOptions,
        kind: ibv_qp_init_attr_ex,
        prepare: impl FnOnce(&mut Self) -> Result<()>,
    ) -> Result<Self> {
        let device = &domain.device;
        let port = device.choose_port(options.port)?;
        if options.traffic_class.is_some() && device.port(port)?.link_layer != LinkLayer::Ethernet {
            let message = format!(
                "`traffic_class` is an IP type of service, and port {port} of {} is not on \
                 Ethernet; use a path's service level",
                device.name
            );
            return Err(Error::new(ErrorKind::Unsupported, message));
        }
        let post_send = device.operation(|context| context.post_send)?;
        let post_receive = device.operation(|context| context.post_recv)?;
        let first_psn = host::random()? as u32 >> 8;
        let create = |max_inline: usize| {
            let mut attributes = ibv_qp_init_attr_ex {
                send_cq: queue.raw.as_ptr(),
                recv_cq: queue.raw.as_ptr(),
                cap: ibv_qp_cap {
                    max_send_wr: options.send_depth as u32,
                    max_recv_wr: options.receive_depth as u32,
                    max_send_sge: options.max_segments as u32,
                    max_recv_sge: options.max_segments as u32,
                    max_inline_data: max_inline.try_into().unwrap_or(u32::MAX),
                },
                comp_mask: IBV_QP_INIT_ATTR_PD | IBV_QP_INIT_ATTR_CREATE_FLAGS,
                pd: domain.raw.as_ptr(),
                ..kind
            };
            // SAFETY: the domain and the queues are live, and outlive the new pair. The extended
            // attributes start with the plain ones.
            let raw = created(unsafe {
                match attributes.create_flags {
                    0 => (device.verbs.ibv_create_qp)(attributes.pd, (&raw mut attributes).cast()),
                    _ => offered(device.extensions.create_qp_ex)?(
                        device.context.as_ptr(),
                        &mut attributes,
                    ),
                }
            });
            raw.map(|raw| (raw, max_inline.min(attributes.cap.max_inline_data as usize)))
        };
        // No query gives a device's inline limit, so after a refusal this tries again without.
        let (raw, max_inline) =
            create(options.max_inline).or_else(|_| create(0)).map_err(|error| {
                match kind.qp_type {
                    IBV_QPT_RAW_PACKET => {
                        frames::raw_error("make a raw packet queue pair", device, error)
                    }
                    _ => locking_error(format_args!("make a queue pair on {}", device.name), error),
                }
            })?;
        let mut pair = Self {
            raw,
            post_send,
            post_receive,
            max_inline,
            receive_mark: if kind.qp_type == IBV_QPT_UD { FROM_DATAGRAM } else { 0 },
            flows: Vec::new(),
            options: options.clone(),
            // SAFETY: the queue pair was just made.
            number: unsafe { (*raw.as_ptr()).qp_num },
            port,
            first_psn,
            advertised: OnceLock::new(),
            partition_index: 0,
            domain: domain.clone(),
            queue: queue.clone(),
        };
        if let Err(error) = prepare(&mut pair) {
            // SAFETY: the queue pair is dropped next.
            unsafe { pair.destroy() }?;
            return Err(error);
        }
        Ok(pair)
    }

    /// Takes a queue pair that has no peer from reset to ready. Of `initial`, the port and the
    /// attributes in `mask` are set first, and `last` names what the last step needs.
    pub(super) fn start(&self, initial: ibv_qp_attr, mask: c_int, last: c_int) -> Result<()> {
        let steps = [(IBV_QPS_INIT, mask | IBV_QP_PORT), (IBV_QPS_RTR, 0), (IBV_QPS_RTS, last)];
        steps.into_iter().try_for_each(|(qp_state, mask)| {
            self.modify(ibv_qp_attr { qp_state, port_num: self.port, ..initial }, mask)
        })
    }

    pub(super) fn device(&self) -> &Device {
        &self.domain.device
    }

    /// How many READs the queue pair has in flight, and serves, at most.
    pub(super) fn read_depth(&self) -> u8 {
        let default = self.device().limits().read_depth().min(QueuePairOptions::MAX_READS);
        self.options.read_depth.unwrap_or(default)
    }

    /// The port as it is now, and where its table has the GID that is or will be advertised.
    fn source(&self) -> Result<(Port, GidEntry)> {
        let port = self.device().port(self.port)?;
        let wanted = self.advertised.get().map(|&(gid, _)| gid).or(self.options.gid);
        addressing::source_gid(&port, wanted, None).map(|source| (port, source))
    }

    fn initialise(&self, pkey_index: u16) -> Result<()> {
        let attributes = ibv_qp_attr {
            qp_state: IBV_QPS_INIT,
            port_num: self.port,
            pkey_index,
            qp_access_flags: self.device().remote_access(),
            ..FromZeros::new_zeroed()
        };
        self.modify(attributes, IBV_QP_PORT | IBV_QP_PKEY_INDEX | IBV_QP_ACCESS_FLAGS)
    }

    pub(super) fn modify(&self, mut attributes: ibv_qp_attr, mask: c_int) -> Result<()> {
        let (device, mask) = (self.device(), mask | IBV_QP_STATE);
        // SAFETY: the queue pair is live, and the attributes are a whole struct.
        status(unsafe { (device.verbs.ibv_modify_qp)(self.raw.as_ptr(), &mut attributes, mask) })
            .map_err(|error| {
                let (number, name) = (self.number, &device.name);
                let state = match attributes.qp_state {
                    IBV_QPS_INIT => "INIT",
                    IBV_QPS_RTR => "RTR, which looks up the peer's address",
                    IBV_QPS_RTS => "RTS",
                    _ => "the error state",
                };
                Error::os(format_args!("move queue pair {number} on {name} to {state}"), error)
            })
    }
}

impl api::ReceiveQueue for QueuePair {
    fn on_fatal_error(&self, handler: FatalErrorHandler) {
        self.device().events.watch(self.raw.addr().get(), handler);
    }

    fn fail(&self) -> Result<()> {
        self.modify(ibv_qp_attr { qp_state: IBV_QPS_ERR, ..FromZeros::new_zeroed() }, 0)
    }

    unsafe fn destroy(&mut self) -> Result<()> {
        self.flows.clear();
        self.device().events.forget(self.raw.addr().get());
        // SAFETY: the queue pair is live, and the caller does not use it again.
        status(unsafe { (self.device().verbs.ibv_destroy_qp)(self.raw.as_ptr()) }).map_err(
            |error| {
                std::mem::forget((self.domain.clone(), self.queue.clone()));
                Error::os(format_args!("destroy a queue pair on {}", self.device().name), error)
            },
        )
    }

    #[inline]
    unsafe fn post_receive(&self, request: NonNull<Request>, id: WorkId) -> Result<(), PostError> {
        // SAFETY: the queue pair is live, and the caller answers for the request and its memory.
        let code = unsafe {
            post::receive(request, id.0 | self.receive_mark, |work, refused| {
                (self.post_receive)(self.raw.as_ptr(), work, refused)
            })
        };
        match code {
            0 => Ok(()),
            code => Err(self.refusal("a receive", code, false)),
        }
    }

    unsafe fn post_receives(&self, chain: &[api::ChainedReceive]) -> Result<(), (usize, Error)> {
        // SAFETY: the queue pair is live, and the caller answers for the requests and their memory.
        unsafe {
            post::receives(chain, self.receive_mark, |work, refused| {
                (self.post_receive)(self.raw.as_ptr(), work, refused)
            })
        }
        .map_err(|(posted, code)| (posted, self.refusal("a receive", code, false).error))
    }
}

impl api::ConnectedPair for QueuePair {
    fn endpoint(&self) -> Result<Endpoint> {
        let (port, source) = self.source()?;
        let &(gid, mtu) = self.advertised.get_or_init(|| (source.gid, port.mtu));
        Ok(Endpoint {
            number: self.number,
            first_psn: self.first_psn,
            gid,
            lid: port.lid,
            mtu,
            reads: self.read_depth(),
            udp_port: None,
            rendezvous: None,
            link_layer: port.link_layer,
            path: Path::default(),
        })
    }

    fn connect(&self, local: &Endpoint, peer: &Endpoint) -> Result<()> {
        if let Some(key) = peer.path.p_key {
            self.initialise(self.device().partition_index(self.port, key)?)?;
        }
        let peer = &peer.with_path(peer.path.or_traffic_class(self.options.traffic_class));
        let grh_required = self.device().requires_grh(self.port);
        let mut attributes = ibv_qp_attr {
            qp_state: IBV_QPS_RTR,
            ah_attr: addressing::address_vector(self.port, &self.source()?.1, grh_required, peer),
            path_mtu: local.mtu_towards(peer).code().into(),
            dest_qp_num: peer.number,
            rq_psn: peer.first_psn,
            max_dest_rd_atomic: local.reads,
            min_rnr_timer: self.options.rnr_timer_code(),
            sq_psn: local.first_psn,
            max_rd_atomic: local.reads.min(peer.reads),
            timeout: self.options.ack_timeout_code(),
            retry_cnt: self.options.retries(),
            rnr_retry: self.options.rnr_retries(),
            ..FromZeros::new_zeroed()
        };
        let path = IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN;
        let responder = IBV_QP_RQ_PSN | IBV_QP_MAX_DEST_RD_ATOMIC | IBV_QP_MIN_RNR_TIMER;
        self.modify(attributes, path | responder)?;
        attributes.qp_state = IBV_QPS_RTS;
        let retries = IBV_QP_TIMEOUT | IBV_QP_RETRY_CNT | IBV_QP_RNR_RETRY;
        self.modify(attributes, IBV_QP_SQ_PSN | IBV_QP_MAX_QP_RD_ATOMIC | retries)
    }

    fn flush_event(&self) -> Option<FlushEvent> {
        // SAFETY: the queue pair is live, and this field never changes.
        if unsafe { (*self.raw.as_ptr()).srq }.is_null() {
            return None;
        }
        let (events, address) = (self.device().events.clone(), self.raw.addr().get());
        Some(Box::new(move |callback| events.after_last_wqe(address, callback)))
    }
}
