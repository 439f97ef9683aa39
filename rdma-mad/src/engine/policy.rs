//! How much to have outstanding, and how long to keep trying.

use std::time::Duration;

use crate::message::Method;

/// A table waits longer, because the kernel's timeout covers its whole transfer and not only its
/// first segment.
const TABLE_TIMEOUT_FACTOR: u32 = 4;
const MAX_DOUBLINGS: u32 = 3;

#[derive(Clone, Copy, Debug)]
pub(crate) struct Policy {
    pub window: usize,
    pub first_timeout: Duration,
    pub retries: u32,
}

impl Default for Policy {
    fn default() -> Self {
        Self { window: 32, first_timeout: Duration::from_secs(1), retries: 2 }
    }
}

impl Policy {
    /// How long an attempt waits for its reply, after `failures` earlier attempts have failed.
    pub(super) fn timeout(&self, method: Method, failures: u32) -> Duration {
        let factor = if method == Method::GET_TABLE { TABLE_TIMEOUT_FACTOR } else { 1 };
        self.doubled(failures) * factor
    }

    /// How long to wait before that attempt. The jitter keeps requests that failed together from
    /// being retried together.
    pub(super) fn backoff(&self, failures: u32, random: &mut fastrand::Rng) -> Duration {
        (self.doubled(failures) / 16).mul_f32(1.0 + random.f32())
    }

    fn doubled(&self, failures: u32) -> Duration {
        self.first_timeout * (1 << failures.min(MAX_DOUBLINGS))
    }
}
