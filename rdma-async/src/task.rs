//! Background tasks and blocking calls on the current runtime.

#![forbid(unsafe_code)]

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use rdma_core::{Error, ErrorKind, Result};
use tokio::task::JoinHandle;

use crate::linger::LingerGuard;

/// A background task that is aborted when this handle is dropped.
#[derive(Debug)]
pub(crate) struct Task {
    handle: JoinHandle<()>,
    is_aborted: Arc<AtomicBool>,
}

impl Task {
    pub fn spawn(task: impl Future<Output = ()> + Send + 'static) -> Self {
        let is_aborted = Arc::<AtomicBool>::default();
        Self { handle: tokio::spawn(LingerGuard::new(task, is_aborted.clone())), is_aborted }
    }
}

impl Drop for Task {
    fn drop(&mut self) {
        self.is_aborted.store(true, Ordering::Release);
        self.handle.abort();
    }
}

/// Runs `call` on tokio's blocking pool. If the future is dropped, the call still finishes, and its
/// result is dropped.
pub(crate) async fn run_blocking<T: Send + 'static>(
    call: impl FnOnce() -> Result<T> + Send + 'static,
) -> Result<T> {
    tokio::task::spawn_blocking(call).await.unwrap_or_else(|_| Err(shutdown_error()))
}

pub(crate) fn shutdown_error() -> Error {
    Error::new(ErrorKind::Shutdown, "the runtime that this was made in has shut down")
}
