//! The task that drives the transaction engine with a transport and tokio's clock.

use std::sync::{Arc, OnceLock};
use std::time::Instant;

use futures::future::{BoxFuture, Fuse, FusedFuture, FutureExt};
use tokio::sync::{Notify, mpsc, oneshot};

use crate::engine::{Engine, Policy, Transaction, Transmit, Waiter};
use crate::error::{Error, Result};
use crate::message::{Address, Destination, Message, Request};
use crate::transport::{Incoming, LocalPort, Port, Socket, run_blocking};

type ReplySender = oneshot::Sender<Result<Message>>;

impl Waiter for ReplySender {
    fn is_cancelled(&self) -> bool {
        self.is_closed()
    }

    fn finish(self, outcome: Result<Message>) {
        _ = self.send(outcome);
    }
}

/// A handle to the driver task. The task runs until every handle is dropped, or one calls `stop`.
#[derive(Clone)]
pub(super) struct Handle {
    /// The channel is bounded, so callers beyond the engine's window wait here, in order.
    queue: mpsc::Sender<Transaction<ReplySender>>,
    shared: Arc<Shared>,
}

struct Shared {
    port: Arc<dyn Port>,
    configured_manager: Option<Address>,
    stop: Notify,
    /// The error that ended the driver, which every later request fails with.
    terminal_error: OnceLock<Error>,
}

impl Handle {
    pub fn spawn(
        port: Arc<dyn Port>,
        socket: Socket,
        policy: Policy,
        configured_manager: Option<Address>,
    ) -> Self {
        let (queue, transactions) = mpsc::channel(policy.window);
        let shared = Shared {
            port,
            configured_manager,
            stop: Notify::new(),
            terminal_error: OnceLock::new(),
        };
        let shared = Arc::new(shared);
        let engine = Engine::new(policy, configured_manager, fastrand::u64(..));
        tokio::spawn(Driver { socket, engine, transactions, shared: shared.clone() }.run());
        Self { queue, shared }
    }

    pub async fn call(&self, destination: Destination, request: &Request) -> Result<Message> {
        let (reply_sender, outcome) = oneshot::channel();
        let transaction = Transaction::new(destination, request, reply_sender)?;
        self.queue.send(transaction).await.map_err(|_| self.terminal_error())?;
        outcome.await.unwrap_or_else(|_| Err(self.terminal_error()))
    }

    /// Runs a blocking call on the port, on tokio's blocking pool.
    pub async fn with_port<T: Send + 'static>(
        &self,
        call: impl FnOnce(&dyn Port) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        if self.queue.is_closed() {
            return Err(self.terminal_error());
        }
        let port = self.shared.port.clone();
        run_blocking(move || call(&*port)).await
    }

    pub async fn describe_port(&self) -> Result<LocalPort> {
        self.with_port(|port| port.describe()).await
    }

    pub async fn subnet_manager(&self) -> Result<Address> {
        let port = self.describe_port().await?;
        self.shared.configured_manager.map_or_else(|| port.subnet_manager(), Ok)
    }

    pub async fn stop(&self) {
        self.shared.stop.notify_one();
        self.queue.closed().await;
    }

    pub fn terminal_error(&self) -> Error {
        self.shared.terminal_error.get().cloned().unwrap_or_else(Error::shutdown)
    }
}

struct Driver {
    socket: Socket,
    engine: Engine<ReplySender>,
    transactions: mpsc::Receiver<Transaction<ReplySender>>,
    shared: Arc<Shared>,
}

impl Driver {
    async fn run(mut self) {
        if let Err(error) = self.serve().await {
            _ = self.shared.terminal_error.set(error);
        }
        // The order matters. Dropping the engine fails the pending requests at once, and dropping
        // the channel lets `stop` return, which must wait until the port has been released.
        drop(self.engine);
        self.socket.close().await;
        drop(self.transactions);
    }

    async fn serve(&mut self) -> Result<()> {
        let shared = self.shared.clone();
        let stop = shared.stop.notified();
        let timer = tokio::time::sleep_until(tokio::time::Instant::now());
        tokio::pin!(stop, timer);
        let mut lookup: Fuse<BoxFuture<'static, Result<Address>>> = Fuse::terminated();
        let mut batch = Vec::new();
        loop {
            self.transmit()?;
            if self.engine.poll_manager_lookup() {
                let port = shared.port.clone();
                lookup = run_blocking(move || port.describe()?.subnet_manager()).boxed().fuse();
            }
            let deadline = self.engine.next_deadline().map(tokio::time::Instant::from_std);
            if let Some(deadline) = deadline.filter(|&deadline| deadline != timer.deadline()) {
                timer.as_mut().reset(deadline);
            }
            let free_slots = self.engine.free_slots();
            tokio::select! {
                incoming = self.socket.receive() => {
                    self.handle(incoming?);
                    self.receive_queued()?;
                }
                count = self.transactions.recv_many(&mut batch, free_slots), if free_slots > 0 => {
                    if count == 0 {
                        return Ok(());
                    }
                    batch.drain(..).for_each(|transaction| self.engine.start(transaction));
                }
                () = &mut timer, if deadline.is_some() => {
                    // If the runtime was stalled, replies that arrived in time are still unread.
                    // Read them before timing their requests out.
                    self.receive_queued()?;
                    self.engine.advance(now());
                }
                found = &mut lookup, if !lookup.is_terminated() => match found {
                    Err(error) if error.is_fatal() => return Err(error),
                    found => self.engine.on_manager_lookup(now(), found),
                },
                () = &mut stop => return Ok(()),
            }
        }
    }

    fn transmit(&mut self) -> Result<()> {
        while let Some(Transmit { id, class, to, datagram, timeout }) =
            self.engine.poll_transmit(now())
        {
            match self.socket.transport.send(class, &to, datagram, Some(timeout)) {
                Ok(()) => {}
                Err(error) if error.is_fatal() => return Err(error),
                Err(error) => self.engine.refused(id, error),
            }
        }
        Ok(())
    }

    fn receive_queued(&mut self) -> Result<()> {
        // The loop is bounded so that a flood of datagrams cannot starve the other tasks.
        for _ in 0..self.engine.in_flight() {
            let Some(incoming) = self.socket.transport.receive()? else { break };
            self.handle(incoming);
        }
        Ok(())
    }

    fn handle(&mut self, incoming: Incoming) {
        match incoming {
            Incoming::Message(reply) => self.engine.receive(now(), reply),
            Incoming::Lost(id) => self.engine.lost(now(), id),
            Incoming::Malformed => {}
        }
    }
}

/// Reads tokio's clock rather than the system's, because a user's tests may have paused it.
fn now() -> Instant {
    tokio::time::Instant::now().into_std()
}
