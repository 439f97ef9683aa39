//! What is fixed when a queue pair gets its channel.

use crate::transport::local_settings::LocalSettings;

pub(crate) struct PairSettings {
    pub local: LocalSettings,
    pub first_psn: u32,
    /// How many READ and atomic requests this end may have in flight.
    pub read_depth: u8,
    /// Whether the connection manager has connected the queue pair. The end of the peer's queue
    /// pair is then a disconnect. One that was connected by hand finds out with its next request.
    pub is_managed: bool,
}
