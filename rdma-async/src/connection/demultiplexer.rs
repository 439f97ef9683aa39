//! Takes a connection's receives in a background task. WRITEs with immediate data and notices go
//! to a [`WriteCounter`], and messages are queued for `Connection::recv`.

use std::sync::{Arc, OnceLock};

use rdma_core::{Completion, Error, ErrorKind, NoticeFilter, Result};
use tokio::sync::{Mutex, mpsc};

use super::receiver::{Receiver, Repost};
use crate::counter::WriteCounter;
use crate::task::{Task, shutdown_error};

pub(super) struct Demultiplexer {
    messages: Mutex<mpsc::Receiver<Completion>>,
    /// Why the task ended. It is set before `messages` closes.
    terminal_error: Arc<OnceLock<Error>>,
    _task: Task,
}

impl Demultiplexer {
    pub fn start(receiver: Receiver, counter: &WriteCounter) -> Self {
        let ((sender, messages), terminal_error) = (mpsc::channel(receiver.depth), Arc::default());
        counter.attach();
        let task = DemultiplexerTask {
            receiver,
            counter: counter.clone(),
            sender,
            terminal_error: Arc::clone(&terminal_error),
        };
        Self { messages: messages.into(), terminal_error, _task: Task::spawn(task.run()) }
    }

    pub async fn recv(&self) -> Result<Option<Completion>> {
        match (self.messages.lock().await.recv().await, self.terminal_error.get()) {
            (None, Some(cause)) if cause.kind() != ErrorKind::Disconnected => Err(cause.clone()),
            (message, _) => Ok(message),
        }
    }
}

impl Drop for Demultiplexer {
    fn drop(&mut self) {
        let _ = self.terminal_error.set(closed());
    }
}

struct DemultiplexerTask {
    receiver: Receiver,
    counter: WriteCounter,
    sender: mpsc::Sender<Completion>,
    terminal_error: Arc<OnceLock<Error>>,
}

impl DemultiplexerTask {
    async fn run(self) {
        let cause = loop {
            if let Err(cause) = self.dispatch_one().await {
                break cause;
            }
        };
        self.receiver.pair.fail(cause.clone());
        let _ = self.terminal_error.set(cause);
    }

    async fn dispatch_one(&self) -> Result<()> {
        let received = self.receiver.recv(Repost::AtOnce, Some).await?.ok_or_else(closed)?;
        match received.immediate().filter(|_| received.is_remote_write()) {
            Some(value) => self.counter.count(value),
            None if NoticeFilter::is_notice(&received) => self.counter.add_notice(&received),
            None => self.sender.send(received).await.map_err(|_| closed()),
        }
    }
}

impl Drop for DemultiplexerTask {
    fn drop(&mut self) {
        self.counter.detach(self.terminal_error.get_or_init(shutdown_error).clone());
    }
}

fn closed() -> Error {
    Error::new(ErrorKind::Disconnected, "the connection was closed")
}
