//! The task behind a client's subscriptions. It keeps them registered with the subnet
//! administrator, acknowledges each Report, and passes its notice to the subscribers.

use std::collections::{HashSet, VecDeque};
use std::time::Duration;

use futures::future::join_all;
use tokio::sync::{broadcast, mpsc, oneshot};
use tokio::time::{Instant, sleep};

use super::Agent;
use super::driver::Handle;
use crate::attributes::{Attribute, InformInfo, Notice, TrapNumber};
use crate::error::{Error, ErrorKind, Result};
use crate::log;
use crate::message::{Address, Class, Destination, Message, Method, Reply};

/// How often to ask the port whether the subnet manager has changed.
const MANAGER_CHECK_PERIOD: Duration = Duration::from_secs(1);
/// How often every subscription is registered again. A subnet manager that restarts at the same LID
/// forgets its subscribers, and the local port gives no sign of that.
const RENEWAL_PERIOD: Duration = Duration::from_secs(30);
/// How many recent Reports are remembered, so that a retransmitted one is delivered only once.
const DEDUPLICATION_WINDOW: usize = 64;

pub(super) enum Command {
    Add(Subscriber, oneshot::Sender<Result<()>>),
    /// Asks the task to compare the registrations with the subscribers, because one was dropped.
    Reconcile,
    Stop,
}

pub(super) struct Subscriber {
    pub interest: InformInfo,
    pub sender: broadcast::Sender<Result<Notice>>,
}

pub(super) fn spawn(driver: Handle, sm_key: u64) -> mpsc::Sender<Command> {
    let (sender, commands) = mpsc::channel(16);
    let registrar = Registrar {
        driver,
        sm_key,
        manager: None,
        manager_changed: false,
        requested: HashSet::new(),
        confirmed: HashSet::new(),
        renewed: Instant::now(),
    };
    tokio::spawn(SubscriptionTask { receiver: ReportReceiver::default(), registrar }.run(commands));
    sender
}

struct SubscriptionTask {
    receiver: ReportReceiver,
    registrar: Registrar,
}

impl SubscriptionTask {
    async fn run(mut self, mut commands: mpsc::Receiver<Command>) {
        loop {
            let is_listening = self.receiver.agent.is_some();
            let next = async {
                tokio::select! {
                    command = commands.recv() => command.unwrap_or(Command::Stop),
                    () = sleep(MANAGER_CHECK_PERIOD), if is_listening => Command::Reconcile,
                }
            };
            match self.receiver.serve_during(next).await {
                Command::Add(subscriber, done) => _ = done.send(self.add(subscriber).await),
                Command::Reconcile => match self.reconcile().await {
                    Err(error) if error.is_fatal() => self.receiver.fail(&error),
                    Err(error) => log::warn!(%error, "cannot renew a subscription yet"),
                    Ok(()) => {}
                },
                Command::Stop => break,
            }
        }
        self.receiver.subscribers.clear();
        _ = self.reconcile().await;
    }

    async fn add(&mut self, subscriber: Subscriber) -> Result<()> {
        if self.receiver.agent.is_none() {
            // Check for a subnet manager first, because its absence is the likelier fault.
            self.registrar.driver.subnet_manager().await?;
            let class = Class::SUBNET_ADMINISTRATION;
            let agent = Agent::open(&self.registrar.driver, class, &[Method::REPORT]).await?;
            self.receiver.agent = Some(agent);
        }
        let sender = subscriber.sender.clone();
        self.receiver.subscribers.push(subscriber);
        let outcome = self.reconcile().await;
        if outcome.is_err() {
            // Forget the refused subscriber, or its trap would fail the next subscription too.
            self.receiver.subscribers.retain(|subscriber| !subscriber.sender.same_channel(&sender));
        }
        outcome
    }

    /// Brings the subnet administrator's registrations into line with the live subscribers.
    async fn reconcile(&mut self) -> Result<()> {
        let Self { receiver, registrar } = self;
        receiver.subscribers.retain(|subscriber| subscriber.sender.receiver_count() > 0);
        let wanted =
            InformInfo::covering(receiver.subscribers.iter().map(|subscriber| subscriber.interest));
        if wanted.is_empty() {
            receiver.serve_during(registrar.withdraw_all_but(&wanted)).await;
            (registrar.manager, registrar.manager_changed) = (None, false);
            if let Some(agent) = receiver.agent.take() {
                agent.close().await;
            }
            return Ok(());
        }
        receiver.serve_during(registrar.follow_manager()).await?;
        // Register the new traps before withdrawing the old ones. While they overlap a notice may
        // arrive twice, which is better than missing it.
        receiver.serve_during(registrar.register(&wanted)).await?;
        // Tell the subscribers only after registering again. One that reacts by querying the subnet
        // afresh then misses no later event.
        if std::mem::take(&mut registrar.manager_changed) {
            let message = "the subnet manager changed, so notices may have been missed";
            receiver.broadcast_error(&Error::new(ErrorKind::Lagged, message));
        }
        receiver.serve_during(registrar.withdraw_all_but(&wanted)).await;
        Ok(())
    }
}

/// The traps that the subnet administrator has been asked to report.
struct Registrar {
    driver: Handle,
    sm_key: u64,
    manager: Option<Address>,
    /// Whether the subscribers have yet to hear that the manager changed.
    manager_changed: bool,
    /// The traps that may be registered: a request was sent, even if no reply confirmed it.
    requested: HashSet<TrapNumber>,
    confirmed: HashSet<TrapNumber>,
    renewed: Instant,
}

impl Registrar {
    async fn follow_manager(&mut self) -> Result<()> {
        let manager = self.driver.subnet_manager().await?;
        let has_changed = self.manager.replace(manager).is_some_and(|last| last != manager);
        if has_changed || self.renewed.elapsed() >= RENEWAL_PERIOD {
            self.confirmed.clear();
            self.renewed = Instant::now();
        }
        self.manager_changed |= has_changed;
        Ok(())
    }

    async fn register(&mut self, wanted: &HashSet<TrapNumber>) -> Result<()> {
        let missing: Vec<_> = wanted.difference(&self.confirmed).copied().collect();
        self.requested.extend(&missing);
        let outcomes = join_all(missing.iter().map(|&trap| self.set(trap, true))).await;
        let granted = missing.iter().zip(&outcomes).filter(|(_, outcome)| outcome.is_ok());
        self.confirmed.extend(granted.map(|(trap, _)| trap));
        outcomes.into_iter().collect()
    }

    /// Unsubscribes from every other trap. Failures are ignored, because a subnet administrator
    /// drops a subscriber that stops acknowledging its reports anyway.
    async fn withdraw_all_but(&mut self, wanted: &HashSet<TrapNumber>) {
        let unwanted: Vec<_> = self.requested.extract_if(|trap| !wanted.contains(trap)).collect();
        self.confirmed.retain(|trap| wanted.contains(trap));
        join_all(unwanted.into_iter().map(|trap| self.set(trap, false))).await;
    }

    async fn set(&self, trap: TrapNumber, subscribe: bool) -> Result<()> {
        let request = InformInfo::request(trap, subscribe, self.sm_key);
        // Use the address just read from the port. The driver's cached one stays stale until a
        // request to it times out.
        let manager = self.manager.map_or(Destination::SubnetManager, Destination::Address);
        self.driver.call(manager, &request).await.map(drop)
    }
}

/// Receives Reports, and passes their notices to the subscribers.
#[derive(Default)]
struct ReportReceiver {
    agent: Option<Agent>,
    subscribers: Vec<Subscriber>,
    recent: VecDeque<(u64, Notice)>,
}

impl ReportReceiver {
    /// Runs `work`, and meanwhile handles Reports so that they are acknowledged in time.
    async fn serve_during<T>(&mut self, work: impl Future<Output = T>) -> T {
        tokio::pin!(work);
        while let Some(agent) = &mut self.agent {
            tokio::select! {
                output = &mut work => return output,
                report = agent.recv() => match report {
                    Ok(report) => self.handle_report(&report),
                    Err(error) => self.fail(&error),
                },
            }
        }
        work.await
    }

    fn handle_report(&mut self, report: &Message) {
        let (Notice::ID, Ok(notice)) = (report.attribute(), Notice::from_bytes(report.data()))
        else {
            return log::debug!(?report, "ignoring a Report that holds no notice");
        };
        if let Some(agent) = &mut self.agent {
            // If the acknowledgement is lost, the subnet administrator sends the Report again.
            _ = agent.reply(report, &Reply::new(notice.as_bytes()));
        }
        let identity = (report.header().transaction_id.get(), notice.clone());
        if self.recent.contains(&identity) {
            return;
        }
        self.recent.truncate(DEDUPLICATION_WINDOW - 1);
        self.recent.push_front(identity);
        for subscriber in
            self.subscribers.iter().filter(|subscriber| subscriber.interest.matches(&notice))
        {
            _ = subscriber.sender.send(Ok(notice.clone()));
        }
    }

    fn broadcast_error(&self, error: &Error) {
        for subscriber in &self.subscribers {
            _ = subscriber.sender.send(Err(error.clone()));
        }
    }

    fn fail(&mut self, cause: &Error) {
        self.broadcast_error(cause);
        *self = Self::default();
    }
}
