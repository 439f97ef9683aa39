//! Ctrl-C, for commands that finish their work in an orderly way when they get it.

use std::io;

use tokio::signal::unix::{SignalKind, signal};
use tokio::sync::watch;

use crate::output::print_status;

/// Tells any number of tasks that SIGINT or SIGTERM has arrived.
#[derive(Clone)]
pub struct Interrupt(watch::Receiver<bool>);

impl Interrupt {
    /// Starts to catch the signals. A second one ends the process at once, in case the orderly way
    /// waits for a peer that has gone.
    pub fn catch() -> io::Result<Self> {
        let (mut interrupt, mut terminate) =
            (signal(SignalKind::interrupt())?, signal(SignalKind::terminate())?);
        let (sender, receiver) = watch::channel(false);
        tokio::spawn(async move {
            loop {
                tokio::select! {
                    _ = interrupt.recv() => {}
                    _ = terminate.recv() => {}
                }
                if sender.send_replace(true) {
                    print_status("interrupted");
                    std::process::exit(1);
                }
            }
        });
        Ok(Self(receiver))
    }

    pub fn has_arrived(&self) -> bool {
        *self.0.borrow()
    }

    /// Runs `work`, unless a signal has arrived or arrives first.
    pub async fn unless_arrived<T>(&self, work: impl Future<Output = T>) -> Option<T> {
        let mut receiver = self.0.clone();
        tokio::select! {
            biased;
            _ = receiver.wait_for(|&has_arrived| has_arrived) => None,
            output = work => Some(output),
        }
    }
}
