//! What an engine has to report, apart from packets. The engine appends, and its caller empties.

use std::net::SocketAddr;

use crate::work::{RawCompletion, Reason, Status, WorkId};

#[derive(Default)]
pub(crate) struct Output {
    /// Each queue pair's completions are in order.
    pub completions: Vec<RawCompletion>,
    /// Queue pairs that have failed, and may have had no request whose completion says so.
    pub failed: Vec<u32>,
    /// Queue pairs whose peer has disconnected. They may be in another engine, so it is the caller
    /// that fails them.
    pub disconnected: Vec<u32>,
    /// These too may be about another engine's queue pairs, so the caller passes them to each.
    pub resets: Vec<Reset>,
}

impl Output {
    /// Completes a request that was posted in the error state.
    #[cold]
    pub(super) fn flush(&mut self, id: WorkId, reason: Reason) {
        self.completions.push(RawCompletion { reason, ..RawCompletion::of(id, Status::FLUSHED) });
    }
}

/// The process at `remote` has no queue pair `remote_number`, for which it got the packet `psn`.
#[derive(Clone, Copy)]
pub(crate) struct Reset {
    pub remote: SocketAddr,
    pub remote_number: u32,
    pub psn: u32,
}
