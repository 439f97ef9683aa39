//! What every management class says of itself.

use rdma_core::{Gid, Lid};

use crate::error::{Error, Result};
use crate::message::Address;

record! {
    /// A class's capabilities, and where its requests and traps should go (13.4.8.1).
    ClassPortInfo, id 0x01, 72 bytes, {
        /// The newest datagram format that the responder supports.
        base_version: u8 = 0, 8;
        /// The newest version of the class that the responder supports.
        class_version: u8 = 1, 8;
        /// What the responder supports; the class defines the upper byte.
        capability_mask: u16 = 2, 16 hex;
        /// More of what the responder supports.
        capability_mask_2: u32 = 4, 27 hex;
        /// The longest that the responder takes to answer: 4.096 µs times 2 to this power.
        response_time: u8 = 7 + 3, 5;
        /// The GID that requests should go to; zero if they need none.
        redirect_gid: Gid = 8, 128;
        /// The traffic class of redirected requests.
        redirect_traffic_class: u8 = 24, 8;
        /// The service level of redirected requests.
        redirect_service_level: u8 = 25, 4;
        /// The flow label of redirected requests.
        redirect_flow_label: u32 = 25 + 4, 20;
        /// The LID that requests should go to.
        redirect_lid: Lid = 28, 16;
        /// The partition of redirected requests.
        redirect_p_key: u16 = 30, 16 hex;
        /// The queue pair that requests should go to.
        redirect_queue_pair: u32 = 33, 24;
        /// The Q_Key of redirected requests.
        redirect_q_key: u32 = 36, 32 hex;
        /// The GID that traps go to.
        trap_gid: Gid = 40, 128;
        /// The traffic class of traps.
        trap_traffic_class: u8 = 56, 8;
        /// The service level of traps.
        trap_service_level: u8 = 57, 4;
        /// The flow label of traps.
        trap_flow_label: u32 = 57 + 4, 20;
        /// The LID that traps go to.
        trap_lid: Lid = 60, 16;
        /// The partition of traps.
        trap_p_key: u16 = 62, 16 hex;
        /// The hop limit of traps.
        trap_hop_limit: u8 = 64, 8;
        /// The queue pair that traps go to.
        trap_queue_pair: u32 = 65, 24;
        /// The Q_Key of traps.
        trap_q_key: u32 = 68, 32 hex;
    }
}

impl ClassPortInfo {
    /// The address that a redirecting reply sends its request to (13.5.2).
    pub(crate) fn redirect_address(&self) -> Result<Address> {
        let address = Address {
            gid: Some(self.redirect_gid()).filter(|&gid| gid != Gid::default()),
            queue_pair: self.redirect_queue_pair(),
            q_key: self.redirect_q_key(),
            p_key: Some(self.redirect_p_key()).filter(|key| key & 0x7fff != 0),
            service_level: self.redirect_service_level(),
            traffic_class: self.redirect_traffic_class(),
            flow_label: self.redirect_flow_label(),
            ..self.redirect_lid().into()
        };
        if address.queue_pair == 0 || address.check().is_err() {
            return Err(Error::malformed("the reply redirects to no usable port or queue pair"));
        }
        Ok(address)
    }
}
