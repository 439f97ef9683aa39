//! The facts about a device that never change.

use std::fmt;

use super::capabilities::Capabilities;
use crate::address::Guid;
use crate::error::{Error, ErrorKind, Result};

/// The methods of the public `Device` describe these fields.
pub(crate) struct DeviceInfo {
    pub name: String,
    pub provider: Provider,
    pub guid: Guid,
    pub vendor_id: Option<u32>,
    pub limits: Limits,
    pub capabilities: Capabilities,
    /// The clock's rate in kilohertz, and the mask of its bits. They are zero if there is no clock.
    pub clock: (u64, u64),
}

impl DeviceInfo {
    pub fn require(&self, capability: Capabilities) -> Result<()> {
        let Some((lacking, _)) = capability.difference(self.capabilities).iter_names().next()
        else {
            return Ok(());
        };
        let message =
            format!("{} lacks the capability {lacking}; see `rdmactl devices`", self.name);
        Err(Error::new(ErrorKind::Unsupported, message))
    }
}

/// What implements a device.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Provider {
    /// libibverbs: an adapter, or one of the kernel's software devices.
    Verbs,
    /// The embedded RoCE v2 provider.
    Soft,
}

impl fmt::Display for Provider {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Verbs => "verbs",
            Self::Soft => "soft",
        })
    }
}

/// The largest queues and requests that a device takes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[doc(alias("ibv_device_attr", "ibv_query_device"))]
pub struct Limits {
    pub(crate) queue_capacity: usize,
    pub(crate) queue_depth: usize,
    pub(crate) segments: usize,
    pub(crate) request_len: usize,
    pub(crate) read_depth: u8,
}

impl Limits {
    /// Entries in a completion queue.
    pub fn queue_capacity(&self) -> usize {
        self.queue_capacity
    }

    /// Requests in a send or receive queue.
    pub fn queue_depth(&self) -> usize {
        self.queue_depth
    }

    /// Buffers in one request.
    pub fn segments(&self) -> usize {
        self.segments
    }

    /// Bytes in one send, write or READ: 2 GiB, or less where a port's `max_msg_sz` says so.
    pub fn request_len(&self) -> usize {
        self.request_len
    }

    /// READs and atomic operations that a queue pair has in flight, and serves, at once.
    pub fn read_depth(&self) -> u8 {
        self.read_depth
    }
}
