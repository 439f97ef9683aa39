//! A transport's descriptor, registered with the runtime's mio poller.

#![allow(unsafe_code)]

use std::os::fd::OwnedFd;

use tokio::io::Interest;
use tokio::io::unix::AsyncFd;

use super::{Incoming, Transport, run_blocking};
use crate::error::{Error, ErrorKind, Result};

/// Errors are of interest too, because a umad device that is removed signals nothing else.
const INTEREST: Interest = Interest::READABLE.add(Interest::ERROR);

pub(crate) struct Socket {
    pub transport: Box<dyn Transport>,
    descriptor: AsyncFd<OwnedFd>,
}

impl Socket {
    pub fn new(transport: Box<dyn Transport>) -> Result<Self> {
        let register = || {
            let descriptor = transport.as_fd().try_clone_to_owned()?;
            // SAFETY: the `AsyncFd` owns this duplicate, which is private and never replaced, so it
            // stays open on the same file until the registration is dropped.
            Ok(unsafe { AsyncFd::register_with_interest(descriptor, INTEREST) }?)
        };
        let descriptor = register()
            .map_err(|error| Error::os(ErrorKind::Other, "poll the transport", error, ""))?;
        Ok(Self { transport, descriptor })
    }

    /// Waits for the next datagram. Cancelling loses nothing.
    pub async fn receive(&mut self) -> Result<Incoming> {
        tokio::task::consume_budget().await;
        loop {
            let mut ready = self.descriptor.ready(INTEREST).await.map_err(|_| Error::shutdown())?;
            match self.transport.receive()? {
                Some(incoming) => return Ok(incoming),
                None => ready.clear_ready(),
            }
        }
    }

    /// Closes the transport on the blocking pool. If cancelled, it still closes.
    pub async fn close(self) {
        let Self { transport, descriptor } = self;
        drop(descriptor);
        let close = move || {
            transport.close();
            Ok(())
        };
        // This fails only if the runtime is gone. The transport is then dropped, which also
        // releases the port.
        _ = run_blocking(close).await;
    }
}
