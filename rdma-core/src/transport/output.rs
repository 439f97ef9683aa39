//! What an engine has to report, apart from packets. The engine appends, and its caller empties.

use crate::work::RawCompletion;

#[derive(Default)]
pub(crate) struct Output {
    /// Each queue pair's completions are in order.
    pub completions: Vec<RawCompletion>,
    /// Queue pairs that have failed, and may have had no request whose completion says so.
    pub failed: Vec<u32>,
    /// Queue pairs whose peer has disconnected. They may be in another engine, so it is the caller
    /// that fails them.
    pub disconnected: Vec<u32>,
}
