//! Raw packet queue pairs, the hashing one over work queues, and the rules that steer frames there.

#![allow(unsafe_code)]

use std::io;
use std::ptr::NonNull;
use std::sync::Arc;

use zerocopy::FromZeros;

use super::abi::*;
use super::{CompletionQueue, Device, Domain, QueuePair, ReceiveQueue};
use super::{created, locking_error, offered, warn_if_leaked};
use crate::address::{LinkLayer, Mac};
use crate::description::Port;
use crate::error::{Error, ErrorKind, Result};
use crate::host;
use crate::options::FrameOptions;
use crate::provider::api::Device as _;

/// An object of the extended verbs, which is destroyed when dropped.
pub(super) struct Owned<T> {
    raw: NonNull<T>,
    destroy: unsafe extern "C" fn(*mut T) -> libc::c_int,
}

// SAFETY: libibverbs' calls are thread-safe.
unsafe impl<T> Send for Owned<T> {}
// SAFETY: as above.
unsafe impl<T> Sync for Owned<T> {}

impl<T> Drop for Owned<T> {
    fn drop(&mut self) {
        // SAFETY: the object is live and is not used again, and its owner keeps the context open.
        warn_if_leaked("a part of flow steering", unsafe { (self.destroy)(self.raw.as_ptr()) });
    }
}

pub(super) type Flow = Owned<ibv_flow>;

pub(super) fn raw_error(action: &str, device: &Device, error: io::Error) -> Error {
    let action = format!("{action} on {}", device.name);
    if error.kind() != io::ErrorKind::PermissionDenied {
        return locking_error(action, error);
    }
    let message = format!(
        "cannot {action}: {error}; that needs CAP_NET_RAW, so run as root or grant it with `setcap`"
    );
    Error::with_os_error(ErrorKind::PermissionDenied, message, error)
}

/// The Ethernet port that `options` choose, by its number or its interface.
fn choose_port(device: &Device, options: &FrameOptions) -> Result<u8> {
    let interface = options.interface.as_deref().map(host::interface_index).transpose()?;
    let suits = |port: &Port| {
        port.link_layer == LinkLayer::Ethernet
            && options.pair.port.is_none_or(|number| number == port.number)
            && (interface.is_none() || port.gids.iter().any(|gid| gid.interface_index == interface))
    };
    device.ports()?.into_iter().find(suits).map(|port| port.number).ok_or_else(|| {
        let number = options.pair.port.map(|number| format!(" {number}")).unwrap_or_default();
        let name =
            options.interface.as_ref().map(|name| format!(" for {name:?}")).unwrap_or_default();
        let message =
            format!("{} has no Ethernet port{number}{name}; see `rdmactl devices`", device.name);
        Error::new(ErrorKind::NoDevice, message)
    })
}

/// # Safety
///
/// The queue pair must be live, and outlive the flows.
unsafe fn steer(
    device: &Device,
    pair: NonNull<ibv_qp>,
    port: u8,
    options: &FrameOptions,
) -> Result<Vec<Flow>> {
    /// A rule's specifications follow it in memory.
    #[derive(FromZeros)]
    #[repr(C)]
    struct Rule(ibv_flow_attr, ibv_flow_spec_eth);

    let add = |destination: Option<Mac>| {
        let mut rule = Rule::new_zeroed();
        let Rule(flow, spec) = &mut rule;
        (flow.port, flow.kind, flow.size) =
            (port, IBV_FLOW_ATTR_SNIFFER, size_of::<ibv_flow_attr>() as u16);
        if let Some(mac) = destination {
            (flow.kind, flow.num_of_specs, flow.size) =
                (IBV_FLOW_ATTR_NORMAL, 1, size_of::<Rule>() as u16);
            (spec.kind, spec.size) = (IBV_FLOW_SPEC_ETH, size_of::<ibv_flow_spec_eth>() as u16);
            (spec.destination, spec.destination_mask) = (mac.octets(), [0xff; 6]);
        }
        let (create, destroy) = (
            offered(device.extensions.ibv_create_flow)?,
            offered(device.extensions.ibv_destroy_flow)?,
        );
        // SAFETY: the queue pair is live, and the rule is as long as it says.
        created(unsafe { create(pair.as_ptr(), (&raw mut rule).cast()) })
            .map(|raw| Flow { raw, destroy })
    };
    let flows = match options.everything {
        true => add(None).map(|flow| vec![flow]),
        false => options.destinations.iter().copied().map(Some).map(add).collect(),
    };
    flows.map_err(|error| raw_error("add a flow rule", device, error))
}

impl QueuePair {
    pub fn raw_packet(
        domain: &Arc<Domain>,
        queue: &Arc<CompletionQueue>,
        options: &FrameOptions,
    ) -> Result<Self> {
        let sizes = options.pair.clone().port(choose_port(&domain.device, options)?);
        let kind = ibv_qp_init_attr_ex {
            qp_type: IBV_QPT_RAW_PACKET,
            create_flags: if options.strip_cvlan { IBV_QP_CREATE_CVLAN_STRIPPING } else { 0 },
            ..FromZeros::new_zeroed()
        };
        Self::create(domain, queue, &sizes, kind, |pair| {
            pair.start(FromZeros::new_zeroed(), 0, 0)?;
            // SAFETY: the queue pair is live, and drops its flows before it is destroyed.
            pair.flows = unsafe { steer(pair.device(), pair.raw, pair.port, options) }?;
            Ok(())
        })
    }
}

/// The objects that spread frames over work queues. The fields are in the order of destruction.
pub(crate) struct RssGroup {
    _flows: Vec<Flow>,
    _pair: Owned<ibv_qp>,
    _table: Owned<ibv_rwq_ind_table>,
    _domain: Arc<Domain>,
}

impl RssGroup {
    /// The number of `queues` is a power of two.
    pub fn new(
        domain: &Arc<Domain>,
        queues: &[&ReceiveQueue],
        options: &FrameOptions,
    ) -> Result<Self> {
        let (device, port) = (&domain.device, choose_port(&domain.device, options)?);
        let (verbs, context) = (&device.extensions, device.context.as_ptr());
        let mut members: Vec<_> = queues.iter().map(|queue| queue.as_work()).collect();
        // A key that repeats every 16 bits hashes both directions of a flow alike.
        let mut key = [[0x6d, 0x5a]; 20];
        let mut create = || {
            let mut attributes = ibv_rwq_ind_table_init_attr {
                log_ind_tbl_size: members.len().ilog2(),
                ind_tbl: members.as_mut_ptr(),
                comp_mask: 0,
            };
            let (create, destroy) =
                (offered(verbs.create_rwq_ind_table)?, offered(verbs.destroy_rwq_ind_table)?);
            // SAFETY: the context is open, and the list has as many live work queues as it says.
            let raw = created(unsafe { create(context, &mut attributes) })?;
            let table = Owned { raw, destroy };
            let mut attributes = ibv_qp_init_attr_ex {
                qp_type: IBV_QPT_RAW_PACKET,
                comp_mask: IBV_QP_INIT_ATTR_PD
                    | IBV_QP_INIT_ATTR_IND_TABLE
                    | IBV_QP_INIT_ATTR_RX_HASH,
                pd: domain.raw.as_ptr(),
                rwq_ind_tbl: table.raw.as_ptr(),
                rx_hash_conf: ibv_rx_hash_conf {
                    rx_hash_function: IBV_RX_HASH_FUNC_TOEPLITZ,
                    rx_hash_key_len: size_of_val(&key) as u8,
                    rx_hash_key: key.as_flattened_mut().as_mut_ptr(),
                    // A queue pair can hash only one version of IP, so IPv6 frames are not spread.
                    rx_hash_fields_mask: IBV_RX_HASH_SRC_IPV4 | IBV_RX_HASH_DST_IPV4,
                },
                ..FromZeros::new_zeroed()
            };
            // SAFETY: the domain and the table are live, and the key is as long as it is said to be.
            let raw = created(unsafe { offered(verbs.create_qp_ex)?(context, &mut attributes) })?;
            Ok((Owned { raw, destroy: device.verbs.ibv_destroy_qp }, table))
        };
        let made =
            create().map_err(|error| raw_error("make a hashing queue pair", device, error))?;
        // SAFETY: the queue pair is live, and is dropped after the flows.
        let _flows = unsafe { steer(device, made.0.raw, port, options) }?;
        Ok(Self { _flows, _pair: made.0, _table: made.1, _domain: domain.clone() })
    }
}
