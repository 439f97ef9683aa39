//! The settings of a peer's rails.

use std::collections::BTreeMap;
use std::time::Duration;

use rdma_core::{Error, ErrorKind, Result};

use super::MAX_RAILS;
use super::wire::RECEIVE_LEN;
use crate::connection::ConnectionOptions;

/// The settings of a [`Peer`](super::Peer) or a [`PeerListener`](super::PeerListener).
#[derive(Clone, Debug)]
#[must_use]
pub struct PeerOptions {
    connection: ConnectionOptions,
    by_address: BTreeMap<usize, ConnectionOptions>,
    pub(super) discovers: bool,
    pub(super) rail_timeout: Duration,
    pub(super) rejoin_timeout: Duration,
}

impl Default for PeerOptions {
    fn default() -> Self {
        Self {
            connection: ConnectionOptions::new(),
            by_address: BTreeMap::new(),
            discovers: false,
            rail_timeout: Duration::from_millis(40),
            rejoin_timeout: Duration::from_secs(30),
        }
    }
}

impl PeerOptions {
    /// The defaults.
    pub fn new() -> Self {
        Self::default()
    }

    /// The options of each rail. They may have no private data, and no `max_message_size` below the
    /// default.
    pub fn connection(self, connection: ConnectionOptions) -> Self {
        Self { connection, ..self }
    }

    /// Replaces those options for the address with this index in the list that is connected to or
    /// bound, to give it a device or a local address of its own.
    pub fn connection_for(mut self, index: usize, connection: ConnectionOptions) -> Self {
        self.by_address.insert(index, connection);
        self
    }

    /// Makes a client ask the server for its other addresses, and add a rail to each. This is off
    /// by default, because the server then chooses where the client connects. A listener refuses it.
    pub fn discover(self, discovers: bool) -> Self {
        Self { discovers, ..self }
    }

    /// How long a rail may leave its work unanswered while another rail answers: 40 ms by default,
    /// and from 1 ms to an hour. A rail that is slow or far gets longer, by its measured speed.
    pub fn rail_timeout(self, rail_timeout: Duration) -> Self {
        Self { rail_timeout, ..self }
    }

    /// How long the peer lasts with no rail up: 30 s by default.
    pub fn rejoin_timeout(self, rejoin_timeout: Duration) -> Self {
        Self { rejoin_timeout, ..self }
    }

    pub(super) fn for_address(&self, index: Option<usize>) -> &ConnectionOptions {
        index.and_then(|index| self.by_address.get(&index)).unwrap_or(&self.connection)
    }

    pub(super) fn check(&self, addresses: usize) -> Result<()> {
        let mut all = self.by_address.values().chain([&self.connection]);
        let timeouts = Duration::from_millis(1)..=Duration::from_secs(3600);
        let problem = if !(1..=MAX_RAILS).contains(&addresses) {
            format!("give from 1 to {MAX_RAILS} addresses, not {addresses}")
        } else if let Some(index) = self.by_address.keys().find(|&&index| index >= addresses) {
            format!("`connection_for` names address {index}, but there are only {addresses}")
        } else if !timeouts.contains(&self.rail_timeout) {
            format!("`rail_timeout` must be from 1 ms to an hour, not {:?}", self.rail_timeout)
        } else if all.clone().any(|it| !it.private_data.is_empty()) {
            "rails use the private data themselves; send a message instead".to_owned()
        } else if all.clone().any(|it| it.max_message_size < RECEIVE_LEN) {
            format!("a rail needs a `max_message_size` of {RECEIVE_LEN} or more")
        } else {
            return all.try_for_each(|it| it.check(0));
        };
        Err(Error::new(ErrorKind::InvalidInput, problem))
    }
}
