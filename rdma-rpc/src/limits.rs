//! What one connection may cost.

use std::ops::RangeInclusive;
use std::time::Duration;

use crate::error::{Error, Result};

/// The most that any limit of bytes may be, which is the most that a semaphore can count.
pub(crate) const MAX_BYTES: usize = tokio::sync::Semaphore::MAX_PERMITS;

/// The limits of one connection, for a [client](crate::ClientOptions::limits) or for each client of
/// a [server](crate::Serve::limits).
///
/// The ends tell each other theirs when they connect, and the smaller of each count and size
/// holds. A body that is too large is refused at once. At any other limit, calls wait.
///
/// # Examples
///
/// ```
/// use rdma_rpc::{CallLimits, Client, ClientOptions};
///
/// let limits = CallLimits::new().max_body_size(1 << 30).max_calls(16);
/// let client = Client::with_options("storage:7471", ClientOptions::new().limits(limits))?;
/// # Ok::<_, rdma_rpc::Error>(())
/// ```
#[derive(Clone, Debug)]
#[must_use]
pub struct CallLimits {
    pub(crate) max_calls: usize,
    pub(crate) max_body_size: usize,
    max_bytes: Option<usize>,
    pub(crate) stall_timeout: Duration,
}

impl Default for CallLimits {
    fn default() -> Self {
        Self {
            max_calls: 256,
            max_body_size: 64 << 20,
            max_bytes: None,
            stall_timeout: Duration::from_secs(30),
        }
    }
}

impl CallLimits {
    /// The default limits.
    pub fn new() -> Self {
        Self::default()
    }

    /// How many calls can be in flight: 256 by default, and at most 65,536.
    pub fn max_calls(self, max_calls: usize) -> Self {
        Self { max_calls, ..self }
    }

    /// The longest body of a call or a reply: 64 MiB by default, and at most 1 GiB.
    pub fn max_body_size(self, max_body_size: usize) -> Self {
        Self { max_body_size, ..self }
    }

    /// How many bytes of large bodies can be held in each direction. It must be at least
    /// `max_body_size`, and by default is that or 256 MiB, whichever is more.
    ///
    /// A server learns the size of a reply only once its handler has made it. So it starts no
    /// handler for a client whose unread replies have reached the limit, but those that are already
    /// running can take it further.
    pub fn max_bytes(self, max_bytes: usize) -> Self {
        Self { max_bytes: Some(max_bytes), ..self }
    }

    /// How long the peer may take to say hello, or to take the messages that left together,
    /// before the connection is ended. Those are at most 32. A client also has this long to read a
    /// large reply, and as long again for every 64 MiB that the server then holds for it. 30 s by
    /// default.
    pub fn stall_timeout(self, stall_timeout: Duration) -> Self {
        Self { stall_timeout, ..self }
    }

    pub(crate) fn bytes(&self) -> usize {
        self.max_bytes.unwrap_or(self.max_body_size.max(256 << 20))
    }

    pub(crate) fn check(&self) -> Result<()> {
        check_range("max_calls", self.max_calls, 1..=1 << 16)?;
        check_range("max_body_size", self.max_body_size, 0..=1 << 30)?;
        check_range("max_bytes", self.bytes(), self.max_body_size..=MAX_BYTES)?;
        check_duration("stall_timeout", self.stall_timeout)
    }
}

pub(crate) fn check_range(name: &str, value: usize, range: RangeInclusive<usize>) -> Result<()> {
    if range.contains(&value) {
        return Ok(());
    }
    let (least, most) = range.into_inner();
    Err(Error::invalid(format!("{name} must be from {least} to {most}, not {value}")))
}

/// Refuses a period that is shorter than a tick of tokio's timer.
pub(crate) fn check_duration(name: &str, value: Duration) -> Result<()> {
    if value >= Duration::from_millis(1) {
        return Ok(());
    }
    Err(Error::invalid(format!("{name} must be at least 1 ms, not {value:?}")))
}
