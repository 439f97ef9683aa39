//! The settings of a client.

use std::time::Duration;

use rdma_async::ConnectionOptions;

use crate::error::Result;
use crate::limits::{CallLimits, check_duration};

/// Options for [`Client::with_options`](crate::Client::with_options).
///
/// # Examples
///
/// ```
/// use rdma_rpc::{Client, ClientOptions, ConnectionOptions};
///
/// // Bodies of up to about 64 KiB travel in messages, if the server's listener allows as much.
/// let connection = ConnectionOptions::new().max_message_size(64 << 10);
/// let client = Client::with_options("storage:7471", ClientOptions::new().connection(connection))?;
/// # Ok::<_, rdma_rpc::Error>(())
/// ```
#[derive(Clone, Debug)]
#[must_use]
pub struct ClientOptions {
    pub(super) connection: ConnectionOptions,
    pub(super) limits: CallLimits,
    pub(super) max_backoff: Duration,
    pub(super) restart_timeout: Duration,
}

impl Default for ClientOptions {
    fn default() -> Self {
        Self {
            connection: ConnectionOptions::new(),
            limits: CallLimits::new(),
            max_backoff: Duration::from_secs(1),
            restart_timeout: Duration::from_secs(10),
        }
    }
}

impl ClientOptions {
    /// The default options.
    pub fn new() -> Self {
        Self::default()
    }

    /// The options of each connection: its device, its domain, the size of its messages and so on.
    /// They are checked when it is made.
    pub fn connection(self, connection: ConnectionOptions) -> Self {
        Self { connection, ..self }
    }

    /// The limits to ask for.
    pub fn limits(self, limits: CallLimits) -> Self {
        Self { limits, ..self }
    }

    /// The longest pause between attempts to connect. The pause starts at 10 ms, doubles after each
    /// failure, and is shortened by up to half at random. 1 s by default.
    pub fn max_backoff(self, max_backoff: Duration) -> Self {
        Self { max_backoff, ..self }
    }

    /// How long calls wait for a server that has drained to be replaced. At any other time, a failed
    /// attempt to connect fails the calls that waited for it. 10 s by default.
    pub fn restart_timeout(self, restart_timeout: Duration) -> Self {
        Self { restart_timeout, ..self }
    }

    pub(super) fn check(&self) -> Result<()> {
        self.limits.check()?;
        check_duration("max_backoff", self.max_backoff)
    }
}
