//! A reliable-connected queue pair and its state changes.

#![allow(unsafe_code)]

use std::ptr::NonNull;
use std::sync::Arc;

use libc::c_int;
use zerocopy::FromZeros;

use super::abi::*;
use super::{CompletionQueue, Device, Domain, addressing, created, locking_error, status};
use crate::{Endpoint, Error, GidEntry, Path, Port, QueuePairOptions, Result, host};

/// A queue pair allows these; each region decides for itself.
pub(super) const REMOTE_ACCESS: u32 = (IBV_ACCESS_REMOTE_READ | IBV_ACCESS_REMOTE_WRITE) as u32;

/// Must be [destroyed](Self::destroy): dropping it leaks the device's queue pair.
pub(crate) struct QueuePair {
    pub(super) raw: NonNull<ibv_qp>,
    pub(super) post_send: PostSend,
    pub(super) post_receive: PostRecv,
    pub(super) max_inline: usize,
    pub(super) options: QueuePairOptions,
    number: u32,
    port: u8,
    first_psn: u32,
    domain: Arc<Domain>,
    queue: Arc<CompletionQueue>,
}

// SAFETY: libibverbs' calls are thread-safe.
unsafe impl Send for QueuePair {}
// SAFETY: as above.
unsafe impl Sync for QueuePair {}

impl QueuePair {
    pub fn new(
        domain: &Arc<Domain>,
        queue: &Arc<CompletionQueue>,
        options: &QueuePairOptions,
    ) -> Result<Self> {
        let device = &domain.device;
        let port = device.choose_port(options.port)?;
        let post_send = device.operation(|context| context.post_send)?;
        let post_receive = device.operation(|context| context.post_recv)?;
        let first_psn = host::random()? as u32 >> 8;
        let create = |max_inline: usize| {
            let mut attributes = ibv_qp_init_attr {
                send_cq: queue.raw.as_ptr(),
                recv_cq: queue.raw.as_ptr(),
                cap: ibv_qp_cap {
                    max_send_wr: options.send_depth as u32,
                    max_recv_wr: options.receive_depth as u32,
                    max_send_sge: options.max_segments as u32,
                    max_recv_sge: options.max_segments as u32,
                    max_inline_data: max_inline.try_into().unwrap_or(u32::MAX),
                },
                qp_type: IBV_QPT_RC,
                ..FromZeros::new_zeroed()
            };
            // SAFETY: the domain and the completion queue are live, and the new pair holds both.
            let raw = created(unsafe {
                (device.verbs.ibv_create_qp)(domain.raw.as_ptr(), &mut attributes)
            });
            raw.map(|raw| (raw, max_inline.min(attributes.cap.max_inline_data as usize)))
        };
        // No query gives a device's inline limit.
        let (raw, max_inline) =
            create(options.max_inline).or_else(|_| create(0)).map_err(|error| {
                locking_error(format_args!("make a queue pair on {}", device.name), error)
            })?;
        let mut pair = Self {
            raw,
            post_send,
            post_receive,
            max_inline,
            options: options.clone(),
            // SAFETY: the queue pair was just made.
            number: unsafe { raw.as_ref() }.qp_num,
            port,
            first_psn,
            domain: domain.clone(),
            queue: queue.clone(),
        };
        if let Err(error) = pair.initialise(0) {
            // SAFETY: the queue pair is dropped next.
            unsafe { pair.destroy() }?;
            return Err(error);
        }
        Ok(pair)
    }

    pub fn number(&self) -> u32 {
        self.number
    }

    pub(super) fn device(&self) -> &Device {
        &self.domain.device
    }

    pub fn endpoint(&self) -> Result<Endpoint> {
        let (port, source) = self.source()?;
        Ok(Endpoint {
            number: self.number,
            first_psn: self.first_psn,
            gid: source.gid,
            lid: port.lid,
            mtu: port.mtu,
            reads: self.device().reads(),
            udp_port: None,
            link_layer: port.link_layer,
            path: Path::default(),
        })
    }

    fn source(&self) -> Result<(Port, GidEntry)> {
        let port = self.device().ports()?.swap_remove(usize::from(self.port) - 1);
        addressing::source_gid(&port, self.options.gid).map(|source| (port, source))
    }

    pub fn connect(&self, local: &Endpoint, peer: &Endpoint) -> Result<()> {
        if let Some(key) = peer.path.partition_key {
            self.initialise(self.device().partition_index(self.port, key)?)?;
        }
        let flags = self.device().query_port(self.port).map_or(0, |port| port.flags);
        let grh_required = flags & IBV_QPF_GRH_REQUIRED != 0;
        let mut attributes = ibv_qp_attr {
            qp_state: IBV_QPS_RTR,
            ah_attr: addressing::address_vector(self.port, &self.source()?.1, grh_required, peer),
            path_mtu: local.mtu_towards(peer).code().into(),
            dest_qp_num: peer.number,
            rq_psn: peer.first_psn,
            max_dest_rd_atomic: local.reads,
            min_rnr_timer: QueuePairOptions::RNR_TIMER,
            sq_psn: local.first_psn,
            max_rd_atomic: local.reads.min(peer.reads),
            timeout: self.options.ack_timeout_code(),
            retry_cnt: QueuePairOptions::RETRIES,
            rnr_retry: QueuePairOptions::RNR_RETRIES,
            ..FromZeros::new_zeroed()
        };
        let path = IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN;
        let responder = IBV_QP_RQ_PSN | IBV_QP_MAX_DEST_RD_ATOMIC | IBV_QP_MIN_RNR_TIMER;
        self.modify(attributes, path | responder)?;
        attributes.qp_state = IBV_QPS_RTS;
        let retries = IBV_QP_TIMEOUT | IBV_QP_RETRY_CNT | IBV_QP_RNR_RETRY;
        self.modify(attributes, IBV_QP_SQ_PSN | IBV_QP_MAX_QP_RD_ATOMIC | retries)
    }

    fn initialise(&self, pkey_index: u16) -> Result<()> {
        let attributes = ibv_qp_attr {
            qp_state: IBV_QPS_INIT,
            port_num: self.port,
            pkey_index,
            qp_access_flags: REMOTE_ACCESS,
            ..FromZeros::new_zeroed()
        };
        self.modify(attributes, IBV_QP_PORT | IBV_QP_PKEY_INDEX | IBV_QP_ACCESS_FLAGS)
    }

    pub fn fail(&self) -> Result<()> {
        self.modify(ibv_qp_attr { qp_state: IBV_QPS_ERR, ..FromZeros::new_zeroed() }, 0)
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

    /// # Safety
    ///
    /// Nothing but dropping may follow.
    pub unsafe fn destroy(&mut self) -> Result<()> {
        // SAFETY: the queue pair is live, and the caller does not use it again.
        status(unsafe { (self.device().verbs.ibv_destroy_qp)(self.raw.as_ptr()) }).map_err(
            |error| {
                std::mem::forget((self.domain.clone(), self.queue.clone()));
                Error::os(format_args!("destroy a queue pair on {}", self.device().name), error)
            },
        )
    }
}
