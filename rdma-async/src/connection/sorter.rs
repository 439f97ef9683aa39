//! Takes a connection's receives in the background: writes are counted, and messages kept.

use std::sync::{Arc, OnceLock};

use tokio::sync::{Mutex, mpsc};

use super::inbox::Inbox;
use crate::reactor::{Task, shutdown};
use crate::{Completion, Error, ErrorKind, Result, WriteCounter};

pub(super) struct Sorter {
    messages: Mutex<mpsc::Receiver<Completion>>,
    /// Set before `messages` closes.
    ending: Arc<OnceLock<Error>>,
    _task: Task,
}

impl Sorter {
    pub fn start(inbox: Inbox, counter: &WriteCounter) -> Self {
        let ((sender, messages), ending) = (mpsc::channel(inbox.depth), Arc::default());
        counter.join();
        let duty = Duty { inbox, counter: counter.clone(), sender, ending: Arc::clone(&ending) };
        Self { messages: messages.into(), ending, _task: Task::spawn(duty.run()) }
    }

    pub async fn next(&self) -> Result<Option<Completion>> {
        match (self.messages.lock().await.recv().await, self.ending.get()) {
            (None, Some(cause)) if cause.kind() != ErrorKind::Disconnected => Err(cause.clone()),
            (message, _) => Ok(message),
        }
    }
}

impl Drop for Sorter {
    fn drop(&mut self) {
        let _ = self.ending.set(closed());
    }
}

struct Duty {
    inbox: Inbox,
    counter: WriteCounter,
    sender: mpsc::Sender<Completion>,
    ending: Arc<OnceLock<Error>>,
}

impl Duty {
    async fn run(self) {
        let cause = loop {
            if let Err(cause) = self.sort_one().await {
                break cause;
            }
        };
        self.inbox.pair.fail(cause.clone());
        let _ = self.ending.set(cause);
    }

    async fn sort_one(&self) -> Result<()> {
        let received = self.inbox.next(Some).await?.ok_or_else(closed)?;
        match received.immediate().filter(|_| received.is_remote_write()) {
            Some(value) => self.counter.count(value),
            None => self.sender.send(received).await.map_err(|_| closed()),
        }
    }
}

impl Drop for Duty {
    fn drop(&mut self) {
        self.counter.leave(self.ending.get_or_init(shutdown).clone());
    }
}

fn closed() -> Error {
    Error::new(ErrorKind::Disconnected, "the connection was closed")
}
