//! The task that joins the engine to a transport and a clock.

use std::sync::{Arc, OnceLock};
use std::time::Instant;

use futures::future::{BoxFuture, Fuse, FusedFuture, FutureExt};
use tokio::sync::{Notify, mpsc, oneshot};

use crate::engine::{Engine, Policy, Transaction, Transmit, Waiter};
use crate::message::{Address, Destination, Message, Request};
use crate::transport::{Arrival, LocalPort, Port, Socket, unblock};
use crate::{Error, Result};

type Answer = oneshot::Sender<Result<Message>>;

impl Waiter for Answer {
    fn has_left(&self) -> bool {
        self.is_closed()
    }

    fn finish(self, outcome: Result<Message>) {
        _ = self.send(outcome);
    }
}

/// The way to a driver, which runs until every handle is dropped or one stops it.
#[derive(Clone)]
pub(super) struct Handle {
    /// Bounded, so that callers beyond the engine's room wait their turn here.
    queue: mpsc::Sender<Transaction<Answer>>,
    shared: Arc<Shared>,
}

struct Shared {
    port: Arc<dyn Port>,
    named_manager: Option<Address>,
    stop: Notify,
    cause_of_end: OnceLock<Error>,
}

impl Handle {
    pub fn spawn(
        port: Arc<dyn Port>,
        socket: Socket,
        policy: Policy,
        named_manager: Option<Address>,
    ) -> Self {
        let (queue, transactions) = mpsc::channel(policy.window);
        let shared =
            Shared { port, named_manager, stop: Notify::new(), cause_of_end: OnceLock::new() };
        let shared = Arc::new(shared);
        let engine = Engine::new(policy, named_manager, fastrand::u64(..));
        tokio::spawn(Driver { socket, engine, transactions, shared: shared.clone() }.run());
        Self { queue, shared }
    }

    pub async fn call(&self, destination: Destination, request: &Request) -> Result<Message> {
        let (answer, outcome) = oneshot::channel();
        let transaction = Transaction::new(destination, request, answer)?;
        self.queue.send(transaction).await.map_err(|_| self.cause_of_end())?;
        outcome.await.unwrap_or_else(|_| Err(self.cause_of_end()))
    }

    /// Runs a blocking call on the port.
    pub async fn with_port<T: Send + 'static>(
        &self,
        call: impl FnOnce(&dyn Port) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        if self.queue.is_closed() {
            return Err(self.cause_of_end());
        }
        let port = self.shared.port.clone();
        unblock(move || call(&*port)).await
    }

    pub async fn describe_port(&self) -> Result<LocalPort> {
        self.with_port(|port| port.describe()).await
    }

    pub async fn subnet_manager(&self) -> Result<Address> {
        let port = self.describe_port().await?;
        self.shared.named_manager.map_or_else(|| port.subnet_manager(), Ok)
    }

    pub async fn stop(&self) {
        self.shared.stop.notify_one();
        self.queue.closed().await;
    }

    pub fn cause_of_end(&self) -> Error {
        self.shared.cause_of_end.get().cloned().unwrap_or_else(Error::shutdown)
    }
}

struct Driver {
    socket: Socket,
    engine: Engine<Answer>,
    transactions: mpsc::Receiver<Transaction<Answer>>,
    shared: Arc<Shared>,
}

impl Driver {
    async fn run(mut self) {
        if let Err(error) = self.serve().await {
            _ = self.shared.cause_of_end.set(error);
        }
        // The waiters go first, and `stop` returns last.
        drop(self.engine);
        self.socket.close().await;
        drop(self.transactions);
    }

    async fn serve(&mut self) -> Result<()> {
        let shared = self.shared.clone();
        let stop = shared.stop.notified();
        let timer = tokio::time::sleep_until(tokio::time::Instant::now());
        tokio::pin!(stop, timer);
        let mut search: Fuse<BoxFuture<'static, Result<Address>>> = Fuse::terminated();
        let mut batch = Vec::new();
        loop {
            self.transmit()?;
            if self.engine.poll_seek_manager() {
                let port = shared.port.clone();
                search = unblock(move || port.describe()?.subnet_manager()).boxed().fuse();
            }
            let alarm = self.engine.alarm().map(tokio::time::Instant::from_std);
            if let Some(alarm) = alarm.filter(|&alarm| alarm != timer.deadline()) {
                timer.as_mut().reset(alarm);
            }
            let room = self.engine.room();
            tokio::select! {
                arrival = self.socket.receive() => {
                    self.take(arrival?);
                    self.take_waiting()?;
                }
                count = self.transactions.recv_many(&mut batch, room), if room > 0 => {
                    if count == 0 {
                        return Ok(());
                    }
                    batch.drain(..).for_each(|transaction| self.engine.start(transaction));
                }
                () = &mut timer, if alarm.is_some() => {
                    // If the runtime was held up, replies that came in time are still unread.
                    self.take_waiting()?;
                    self.engine.advance(now());
                }
                found = &mut search, if !search.is_terminated() => match found {
                    Err(error) if error.is_fatal() => return Err(error),
                    found => self.engine.manager_found(now(), found),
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

    fn take_waiting(&mut self) -> Result<()> {
        // Bounded, so that a flood cannot keep the other tasks from running.
        for _ in 0..self.engine.in_flight() {
            let Some(arrival) = self.socket.transport.receive()? else { break };
            self.take(arrival);
        }
        Ok(())
    }

    fn take(&mut self, arrival: Arrival) {
        match arrival {
            Arrival::Message(reply) => self.engine.receive(now(), reply),
            Arrival::Lost(id) => self.engine.lost(now(), id),
            Arrival::Noise => {}
        }
    }
}

/// The runtime's clock, which a user's tests may have paused.
fn now() -> Instant {
    tokio::time::Instant::now().into_std()
}
