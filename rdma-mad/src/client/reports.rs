//! The task behind a client's subscriptions. It keeps the subnet administrator's idea of them up to
//! date, acknowledges each Report, and passes the notice on.

use std::collections::{HashSet, VecDeque};
use std::time::Duration;

use futures::future::join_all;
use tokio::sync::{broadcast, mpsc, oneshot};
use tokio::time::{Instant, sleep};

use super::Agent;
use super::driver::Handle;
use crate::attributes::{Attribute, InformInfo, Notice, TrapNumber};
use crate::message::{Address, Class, Destination, Message, Method, Reply};
use crate::{Error, ErrorKind, Result};

/// How often to ask the port whether the subnet manager has changed.
const WATCH_PERIOD: Duration = Duration::from_secs(1);
/// A manager that restarts at the same LID forgets its subscribers, and nothing here shows it.
const RENEWAL_PERIOD: Duration = Duration::from_secs(30);
/// How many Reports are remembered, to know one that is sent again.
const REMEMBERED: usize = 64;

pub(super) enum Command {
    Add(Feed, oneshot::Sender<Result<()>>),
    /// A subscription was dropped.
    Review,
    Stop,
}

pub(super) struct Feed {
    pub interest: InformInfo,
    pub sender: broadcast::Sender<Result<Notice>>,
}

pub(super) fn spawn(driver: Handle, sm_key: u64) -> mpsc::Sender<Command> {
    let (sender, commands) = mpsc::channel(16);
    let registrar = Registrar {
        driver,
        sm_key,
        manager: None,
        has_moved: false,
        requested: HashSet::new(),
        confirmed: HashSet::new(),
        renewed: Instant::now(),
    };
    tokio::spawn(Reports { inbox: Inbox::default(), registrar }.run(commands));
    sender
}

struct Reports {
    inbox: Inbox,
    registrar: Registrar,
}

impl Reports {
    async fn run(mut self, mut commands: mpsc::Receiver<Command>) {
        loop {
            let is_listening = self.inbox.agent.is_some();
            let next = async {
                tokio::select! {
                    command = commands.recv() => command.unwrap_or(Command::Stop),
                    () = sleep(WATCH_PERIOD), if is_listening => Command::Review,
                }
            };
            match self.inbox.serve_during(next).await {
                Command::Add(feed, done) => _ = done.send(self.add(feed).await),
                Command::Review => match self.review().await {
                    Err(error) if error.is_fatal() => self.inbox.end(&error),
                    Err(error) => tracing::warn!(%error, "cannot renew a subscription yet"),
                    Ok(()) => {}
                },
                Command::Stop => break,
            }
        }
        self.inbox.feeds.clear();
        _ = self.review().await;
    }

    async fn add(&mut self, feed: Feed) -> Result<()> {
        if self.inbox.agent.is_none() {
            // First, since a port without a subnet manager is the likelier fault.
            self.registrar.driver.subnet_manager().await?;
            let class = Class::SUBNET_ADMINISTRATION;
            let agent = Agent::open(&self.registrar.driver, class, &[Method::REPORT]).await?;
            self.inbox.agent = Some(agent);
        }
        let sender = feed.sender.clone();
        self.inbox.feeds.push(feed);
        let outcome = self.review().await;
        if outcome.is_err() {
            // Its refusal must not fail the next subscription too.
            self.inbox.feeds.retain(|feed| !feed.sender.same_channel(&sender));
        }
        outcome
    }

    async fn review(&mut self) -> Result<()> {
        let Self { inbox, registrar } = self;
        inbox.feeds.retain(|feed| feed.sender.receiver_count() > 0);
        let wanted = InformInfo::covering(inbox.feeds.iter().map(|feed| feed.interest));
        if wanted.is_empty() {
            inbox.serve_during(registrar.withdraw_all_but(&wanted)).await;
            (registrar.manager, registrar.has_moved) = (None, false);
            if let Some(agent) = inbox.agent.take() {
                agent.close().await;
            }
            return Ok(());
        }
        inbox.serve_during(registrar.follow_manager()).await?;
        // In this order, a change of cover repeats a notice sooner than it misses one.
        inbox.serve_during(registrar.register(&wanted)).await?;
        // Only now, so that whoever then reads the subnet afresh misses nothing more.
        if std::mem::take(&mut registrar.has_moved) {
            let message = "the subnet manager changed, so notices may have been missed";
            inbox.tell_all(&Error::new(ErrorKind::Lagged, message));
        }
        inbox.serve_during(registrar.withdraw_all_but(&wanted)).await;
        Ok(())
    }
}

/// The traps that the subnet administrator has been asked to report.
struct Registrar {
    driver: Handle,
    sm_key: u64,
    manager: Option<Address>,
    /// Whether the subscribers have yet to hear that the manager changed.
    has_moved: bool,
    /// Those that it may have on its books, even if no reply said so.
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
        self.has_moved |= has_changed;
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

    /// Failure is let go: a subnet administrator drops a subscriber that stops acknowledging.
    async fn withdraw_all_but(&mut self, wanted: &HashSet<TrapNumber>) {
        let unwanted: Vec<_> = self.requested.extract_if(|trap| !wanted.contains(trap)).collect();
        self.confirmed.retain(|trap| wanted.contains(trap));
        join_all(unwanted.into_iter().map(|trap| self.set(trap, false))).await;
    }

    async fn set(&self, trap: TrapNumber, subscribe: bool) -> Result<()> {
        let request = InformInfo::request(trap, subscribe, self.sm_key);
        // Not by way of the driver's idea of the manager, which lasts until a request times out.
        let manager = self.manager.map_or(Destination::SubnetManager, Destination::Address);
        self.driver.call(manager, &request).await.map(drop)
    }
}

#[derive(Default)]
struct Inbox {
    agent: Option<Agent>,
    feeds: Vec<Feed>,
    recent: VecDeque<(u64, Notice)>,
}

impl Inbox {
    /// Handles Reports until `work` is done.
    async fn serve_during<T>(&mut self, work: impl Future<Output = T>) -> T {
        tokio::pin!(work);
        while let Some(agent) = &mut self.agent {
            tokio::select! {
                output = &mut work => return output,
                report = agent.recv() => match report {
                    Ok(report) => self.take(&report),
                    Err(error) => self.end(&error),
                },
            }
        }
        work.await
    }

    fn take(&mut self, report: &Message) {
        let (Notice::ID, Ok(notice)) = (report.attribute(), Notice::from_bytes(report.data()))
        else {
            return tracing::debug!(?report, "ignoring a Report that holds no notice");
        };
        if let Some(agent) = &mut self.agent {
            // If this is lost, the Report comes again.
            _ = agent.reply(report, &Reply::new(notice.as_bytes()));
        }
        let identity = (report.header().transaction_id.get(), notice.clone());
        if self.recent.contains(&identity) {
            return;
        }
        self.recent.truncate(REMEMBERED - 1);
        self.recent.push_front(identity);
        for feed in self.feeds.iter().filter(|feed| feed.interest.matches(&notice)) {
            _ = feed.sender.send(Ok(notice.clone()));
        }
    }

    fn tell_all(&self, error: &Error) {
        for feed in &self.feeds {
            _ = feed.sender.send(Err(error.clone()));
        }
    }

    fn end(&mut self, cause: &Error) {
        self.tell_all(cause);
        *self = Self::default();
    }
}
