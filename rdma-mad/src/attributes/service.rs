//! The subnet's directory of services.

use rdma_core::Gid;

use super::layout::mask;
use super::{Query, Text};

record! {
    /// A service that a port offers (15.2.5.14). Its id, GID and P_Key identify it.
    ServiceRecord, id 0x31, 176 bytes, {
        /// The id that clients connect to.
        service_id: u64 = 0, 64 id => 0;
        /// The port that offers the service.
        gid: Gid = 8, 128 => 1;
        /// The partition in which it is offered.
        p_key: u16 = 24, 16 hex => 2;
        /// The seconds until the record expires; `u32::MAX` is never.
        lease: u32 = 28, 32 => 4;
        /// Proves the right to use the name. Replies to untrusted requesters hold zeros.
        key: [u8; 16] = 32, 128 => 5;
        /// The service's name.
        name: Text = 48, 512;
        /// Bytes for the service's own use.
        data_8: [u8; 16] = 112, 128 => 7..=22;
        /// 16-bit words for the service's own use.
        data_16: [u16; 8] = 128, 128 => 23..=30;
        /// 32-bit words for the service's own use.
        data_32: [u32; 4] = 144, 128 => 31..=34;
        /// 64-bit words for the service's own use.
        data_64: [u64; 2] = 160, 128 id => 35..=36;
    }
}

impl Query<ServiceRecord> {
    /// The service's name, in full.
    pub fn name(self, text: impl AsRef<[u8]>) -> Self {
        self.set_text("name", bits!(48, 512), mask(6..=6), text.as_ref())
    }
}
