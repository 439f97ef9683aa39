//! Subnet managers.

use rdma_core::Guid;

use super::SmState;

attribute! {
    /// What a subnet manager says of itself (14.2.5.13). Its SM_Key is secret, and is left out.
    SmInfo, id 0x20, 21 bytes, {
        /// The GUID of the manager's port.
        guid: Guid = 0, 64;
        /// A count that rises while the manager works.
        activity_count: u32 = 16, 32;
        /// From 0 to 15. The manager with the highest priority becomes the master.
        priority: u8 = 20, 4;
        /// Whether the manager is the master or a standby.
        state: SmState = 20 + 4, 4;
    }
}
