//! What carries a connection's traffic.

use std::fmt;

/// What carries a connected queue pair's traffic. It shows as `shared-memory`, `udp` or `adapter`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum DataPath {
    /// Rings in memory that the embedded provider shares with a process of this host.
    SharedMemory,
    /// RoCE v2 on the embedded provider's UDP sockets.
    Udp,
    /// An adapter, or one of the kernel's software devices.
    Adapter,
}

impl fmt::Display for DataPath {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::SharedMemory => "shared-memory",
            Self::Udp => "udp",
            Self::Adapter => "adapter",
        })
    }
}
