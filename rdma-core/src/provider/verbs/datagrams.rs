//! Datagram queue pairs and address handles.

#![allow(unsafe_code)]

use std::ptr::NonNull;
use std::sync::Arc;

use zerocopy::FromZeros;

use super::abi::*;
use super::{CompletionQueue, Device, Domain, QueuePair, addressing, created, warn_if_leaked};
use crate::address::{DatagramAddress, LinkLayer};
use crate::error::{Error, ErrorKind, Result};
use crate::options::DatagramOptions;
use crate::provider::api::{self, ConnectedPair as _};
use crate::wire::roce::ROCE_PORT;
use crate::work::RawAddressHandle;

pub(crate) struct AddressHandle {
    pub(super) raw: NonNull<ibv_ah>,
    domain: Arc<Domain>,
}

// SAFETY: libibverbs' calls are thread-safe.
unsafe impl Send for AddressHandle {}
// SAFETY: as above.
unsafe impl Sync for AddressHandle {}

impl Drop for AddressHandle {
    fn drop(&mut self) {
        // SAFETY: the handle is live. Requests that name it held it, and so are gone.
        let destroyed = unsafe { (self.domain.device.verbs.ibv_destroy_ah)(self.raw.as_ptr()) };
        warn_if_leaked("an address handle", destroyed);
    }
}

impl Device {
    pub(super) fn check_udp_port(&self, port: Option<u16>) -> Result<()> {
        let Some(port) = port.filter(|&port| port != ROCE_PORT) else { return Ok(()) };
        let message = format!(
            "{} uses UDP port {ROCE_PORT} alone, not {port}; give an embedded peer that `udp_port`",
            self.name
        );
        Err(Error::new(ErrorKind::Unsupported, message))
    }
}

impl QueuePair {
    pub fn datagram(
        domain: &Arc<Domain>,
        queue: &Arc<CompletionQueue>,
        options: &DatagramOptions,
    ) -> Result<Self> {
        let kind = ibv_qp_init_attr_ex { qp_type: IBV_QPT_UD, ..FromZeros::new_zeroed() };
        Self::create(domain, queue, &options.pair, kind, |pair| {
            let device = &domain.device;
            if !queue.reports_lids && device.port(pair.port)?.link_layer == LinkLayer::InfiniBand {
                let message = format!(
                    "{} cannot report a datagram's sender together with this completion queue's \
                     fields; use a queue without them",
                    device.name
                );
                return Err(Error::new(ErrorKind::Unsupported, message));
            }
            // Asking for the endpoint fixes the GID that the queue pair sends from.
            pair.endpoint()?;
            if let Some(key) = options.p_key {
                pair.partition_index = device.partition_index(pair.port, key)?;
            }
            let initial = ibv_qp_attr {
                qkey: options.q_key,
                pkey_index: pair.partition_index,
                ..FromZeros::new_zeroed()
            };
            pair.start(initial, IBV_QP_PKEY_INDEX | IBV_QP_QKEY, IBV_QP_SQ_PSN)
        })
    }
}

impl api::DatagramPair for QueuePair {
    fn create_address_handle(&self, address: &DatagramAddress) -> Result<RawAddressHandle> {
        let device = self.device();
        device.check_udp_port(address.udp_port)?;
        if let Some(key) = address.path.p_key
            && !device.partition_indices(self.port, key).any(|index| index == self.partition_index)
        {
            return Err(Error::invalid(format!(
                "the path is in partition {key:#06x}, and the queue pair is not; make one with \
                 that `DatagramOptions::p_key`"
            )));
        }
        let address = &address.with_path(address.path.or_traffic_class(self.options.traffic_class));
        let grh_required = device.requires_grh(self.port);
        if address.gid().is_none() && (grh_required || address.lid().is_none()) {
            return Err(Error::invalid(format!(
                "{} needs a GID to send to {address}",
                device.name
            )));
        }
        // The advertised GID is the source for as long as the port has it and it suits the peer.
        let port = device.port(self.port)?;
        let advertised = self.advertised.get().map(|&(gid, _)| gid).filter(|&gid| {
            port.gids.iter().any(|entry| entry.gid == gid)
                && address
                    .gid()
                    .is_none_or(|peer| addressing::scope(peer) == addressing::scope(gid))
        });
        let source = addressing::source_gid(&port, self.options.gid.or(advertised), address.gid())?;
        let mut vector = addressing::address_vector(self.port, &source, grh_required, address);
        // SAFETY: the domain is live, and the new handle holds it.
        let raw =
            created(unsafe { (device.verbs.ibv_create_ah)(self.domain.raw.as_ptr(), &mut vector) })
                .map_err(|error| {
                    Error::os(format_args!("find {address} from {}", device.name), error)
                })?;
        Ok(Box::new(AddressHandle { raw, domain: self.domain.clone() }))
    }
}
