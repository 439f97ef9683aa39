//! Devices, and memory that is registered with them.

use std::net::IpAddr;

use crate::address::{DatagramAddress, Mtu};
use crate::description::{Counters, DeviceInfo, Port};
use crate::error::Result;
use crate::options::DatagramOptions;

pub(crate) trait Device {
    fn info(&self) -> DeviceInfo;

    fn ports(&self) -> Result<Vec<Port>>;

    /// Whether the device can listen at this address of the host.
    fn has_address(&self, address: IpAddr) -> bool;

    fn read_clock(&self) -> Result<u64>;

    /// Fills in the retransmissions, receiver-not-ready waits and drops, as far as they are known.
    fn add_counters(&self, counters: &mut Counters);

    /// Refuses a device that lacks the reliable connections of InfiniBand and RoCE.
    fn check_transport(&self) -> Result<()> {
        Ok(())
    }

    /// Refuses a device on which no queue pair can be connected, even by hand.
    fn check_queue_pairs(&self) -> Result<()> {
        Ok(())
    }

    /// Returns the address and the MTU of the port that `options` lead to. The address lacks the
    /// parts that belong to a queue pair.
    fn datagram_port(&self, options: &DatagramOptions) -> Result<(DatagramAddress, Mtu)>;
}

/// Registered memory. Dropping it without [deregistering](Self::deregister) leaks the registration.
pub(crate) trait Registration {
    fn local_key(&self) -> u32;

    fn remote_key(&self) -> u32;

    fn can_have_windows(&self) -> bool;

    /// After success no peer reaches the memory.
    fn deregister(self) -> Result<()>;
}

/// One queue pair's access to a part of a registration. Dropping it without
/// [closing](Self::close) it leaves the access open.
pub(crate) trait Window {
    fn remote_key(&self) -> u32;

    /// If the window is opened and closed by posted requests, the value that those must carry.
    fn binding(&self) -> Option<u64> {
        None
    }

    /// After success the peer has no access. `was_invalidated` says that a posted request has ended
    /// that already.
    fn close(self, was_invalidated: bool) -> Result<()>;
}
