//! How much to have outstanding, and how long to keep trying.

use std::time::Duration;

use crate::message::Method;

/// The kernel's timeout covers a table's whole transfer, not its first segment.
const TABLE_PATIENCE: u32 = 4;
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
    /// How long the attempt that follows so many failures waits for its reply.
    pub(super) fn timeout(&self, method: Method, failures: u32) -> Duration {
        let patience = if method == Method::GET_TABLE { TABLE_PATIENCE } else { 1 };
        self.doubled(failures) * patience
    }

    /// The rest before that attempt. It is random so that those who failed together part ways.
    pub(super) fn pause(&self, failures: u32, random: &mut fastrand::Rng) -> Duration {
        (self.doubled(failures) / 16).mul_f32(1.0 + random.f32())
    }

    fn doubled(&self, failures: u32) -> Duration {
        self.first_timeout * (1 << failures.min(MAX_DOUBLINGS))
    }
}
