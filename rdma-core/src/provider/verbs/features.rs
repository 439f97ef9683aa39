//! An adapter's optional features, and its clock.

#![allow(unsafe_code)]

use std::ptr;

use zerocopy::FromZeros;

use super::Device;
use super::abi::*;
use crate::address::LinkLayer;
use crate::description::Capabilities;
use crate::provider::api::Device as _;

impl Device {
    pub(super) fn learn_features(&mut self) {
        let context = self.context.as_ptr();
        // SAFETY: the context is open. An extended one ends an allocation whose size lies just
        // before it, so the table is read only if it is all there.
        unsafe {
            let needed = size_of::<verbs_context>() + size_of::<ibv_context>();
            if (*context).abi_compat == ABI_IS_EXTENDED
                && context.cast::<usize>().sub(1).read() >= needed
            {
                self.extensions = context.cast::<verbs_context>().sub(1).read();
            }
        }
        if let Some(query) = self.extensions.query_device_ex {
            let mut attributes = ibv_device_attr_ex::new_zeroed();
            // SAFETY: the context is open, and the attributes are as long as they are said to be.
            if unsafe {
                query(context, ptr::null(), &mut attributes, size_of::<ibv_device_attr_ex>())
            } == 0
            {
                self.extended_attributes = attributes;
            }
        }
        self.capabilities = self.find_capabilities();
        self.request_len = self.find_request_len();
        self.tick_converter = self.find_tick_converter();
    }

    fn find_capabilities(&self) -> Capabilities {
        let (basic, extended) = (&self.attributes, &self.extended_attributes);
        let datagrams = self.transport == IBV_TRANSPORT_IB && basic.max_ah > 0;
        let frames = basic.device_cap_flags & IBV_DEVICE_MANAGED_FLOW_STEERING != 0
            && self.ports().iter().flatten().any(|port| port.link_layer == LinkLayer::Ethernet);
        let strips = extended.raw_packet_caps & IBV_RAW_PACKET_CAP_CVLAN_STRIPPING != 0;
        let hashes = extended.hashing_pair_types >> IBV_QPT_RAW_PACKET & 1 == 1
            && extended.max_wq_type_rq > 0;
        // A queue pair cannot be destroyed while a window of type 2A is bound to it.
        let windows = basic.device_cap_flags & IBV_DEVICE_MEM_WINDOW_TYPE_2B != 0;
        [
            (Capabilities::DATAGRAMS | Capabilities::VNIC, datagrams),
            (Capabilities::SHARED_RECEIVES, basic.max_srq > 0),
            (Capabilities::ATOMICS, basic.atomic_cap != IBV_ATOMIC_NONE),
            (Capabilities::WINDOWS, windows && !self.has_broken_windows()),
            (Capabilities::RAW_PACKETS, frames),
            (Capabilities::CVLAN_STRIPPING, frames && strips),
            (Capabilities::HASHING, frames && hashes),
            (Capabilities::TIMESTAMPS, !matches!(self.clock(), (0, _) | (_, 0))),
            (Capabilities::NATIVE_VNIC, extended.device_cap_flags_ex & DEVICE_RDMA_NETDEV_OPA != 0),
        ]
        .into_iter()
        .filter_map(|(capability, has)| has.then_some(capability))
        .collect()
    }

    /// The remote access that a connected queue pair allows. It is all that the device has, because
    /// each memory region restricts access for itself.
    pub(super) fn remote_access(&self) -> u32 {
        let atomics = self.capabilities.contains(Capabilities::ATOMICS);
        let atomics = if atomics { IBV_ACCESS_REMOTE_ATOMIC } else { 0 };
        (IBV_ACCESS_REMOTE_READ | IBV_ACCESS_REMOTE_WRITE | atomics) as u32
    }

    pub fn clock(&self) -> (u64, u64) {
        let attributes = &self.extended_attributes;
        (attributes.hca_core_clock, attributes.completion_timestamp_mask)
    }
}
