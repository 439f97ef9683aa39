//! What is fixed when a queue pair connects.

use crate::transport::local_settings::LocalSettings;
use crate::transport::packet::Flow;
use crate::wire::extensions::{Extensions, Features};

pub(crate) struct PairSettings {
    pub local: LocalSettings,
    pub flow: Flow,
    pub remote_number: u32,
    /// The first packet sequence number (PSN) in each direction.
    pub send_psn: u32,
    pub receive_psn: u32,
    /// The most payload in a packet, in bytes.
    pub mtu: usize,
    /// How many READ and atomic requests this end may have in flight.
    pub read_depth: u8,
    pub retries: Retries,
    /// The extensions that both ends have, and what else the peer has said about itself.
    pub peer: Extensions,
}

impl PairSettings {
    #[inline]
    pub(super) fn is_selective(&self) -> bool {
        self.peer.features.contains(Features::SELECTIVE_ACK)
    }

    #[inline]
    pub(super) fn carries_acks(&self) -> bool {
        self.peer.features.contains(Features::CARRIED_ACK)
    }

    /// How much of a socket's buffer one full packet takes. The kernel rounds up to a power of two.
    #[inline]
    pub(super) fn packet_cost(&self) -> usize {
        2 * self.mtu + 768
    }
}

/// How often a request is sent again, and how long a peer is told to wait for a receive.
#[derive(Clone, Copy, Default)]
pub(crate) struct Retries {
    /// The exact number of retries after timeouts, which then divide the peer timeout evenly, as on
    /// an adapter. With `None`, the measured round trip decides when to retry.
    pub on_timeout: Option<u8>,
    /// The number of retries after receiver-not-ready (RNR) NAKs. `None` retries for ever.
    pub on_rnr: Option<u8>,
    /// The timer code in this end's RNR NAKs.
    pub rnr_timer: u8,
}
