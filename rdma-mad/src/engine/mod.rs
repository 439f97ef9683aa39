//! The transaction engine. It does no I/O: requests, replies and the time go in, and datagrams,
//! outcomes and the next deadline come out.
//!
//! Every attempt has an id of its own. So a late or repeated reply matches nothing, and the kernel,
//! which refuses an id that is still in flight and cannot cancel one, never sees an id twice.

#![forbid(unsafe_code)]

mod policy;
#[cfg(test)]
mod tests;

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use rdma_core::wire::mad::MadHeader;
use rustc_hash::FxHashMap;

pub(crate) use policy::Policy;

use crate::attributes::ClassPortInfo;
use crate::error::{Error, ErrorKind, Result};
use crate::log::{Span, debug};
use crate::message::{Address, Class, Destination, Message, Method, ReplyStatus, Request};

const MAX_REDIRECTS: u8 = 4;
/// Where the requester's half of the transaction id lies in a datagram.
const ID_OFFSET: usize = std::mem::offset_of!(MadHeader, transaction_id) + 4;

/// The caller that waits for a transaction's outcome.
pub(crate) trait Waiter {
    fn is_cancelled(&self) -> bool;
    fn finish(self, outcome: Result<Message>);
}

/// A request, from when it is encoded until its waiter is answered.
pub(crate) struct Transaction<W> {
    waiter: W,
    span: Span,
    class: Class,
    method: Method,
    attribute: u16,
    datagram: Vec<u8>,
    destination: Destination,
    /// Where a redirect sent the request. It is forgotten if an attempt there goes unanswered.
    redirected_to: Option<Address>,
    redirects: u8,
    failures: u32,
}

impl<W> Transaction<W> {
    pub fn new(destination: Destination, request: &Request, waiter: W) -> Result<Self> {
        let datagram = request.encode(&destination)?;
        let Request { mut class, method, attribute, .. } = *request;
        if let Destination::Route(_) = destination {
            class.id = Class::DIRECTED_ROUTE.id;
        }
        let span = tracing::debug_span!("mad", class = class.id, ?method, attribute, %destination);
        Ok(Self {
            waiter,
            span: Span(span),
            class,
            method,
            attribute,
            datagram,
            destination,
            redirected_to: None,
            redirects: 0,
            failures: 0,
        })
    }
}

/// A datagram for the transport.
pub(crate) struct Transmit<'a> {
    pub id: u32,
    pub class: Class,
    pub to: Address,
    pub datagram: &'a [u8],
    pub timeout: Duration,
}

/// What is known of the subnet manager's address.
enum Manager {
    Configured(Address),
    Found(Address),
    Unknown,
    LookingUp,
}

struct Attempt<W> {
    transaction: Transaction<W>,
    to: Address,
    deadline: Instant,
}

pub(crate) struct Engine<W> {
    policy: Policy,
    manager: Manager,
    random: fastrand::Rng,
    next_id: u32,
    ready: VecDeque<Transaction<W>>,
    sent: FxHashMap<u32, Attempt<W>>,
    backing_off: Vec<(Instant, Transaction<W>)>,
    awaiting_manager: Vec<Transaction<W>>,
    /// A time no later than the earliest deadline. A reply does not update it, so the driver seldom
    /// has to reset its timer, at the cost of an occasional early wake-up.
    next_deadline: Option<Instant>,
}

impl<W: Waiter> Engine<W> {
    pub fn new(policy: Policy, configured_manager: Option<Address>, seed: u64) -> Self {
        let mut random = fastrand::Rng::with_seed(seed);
        Self {
            policy,
            manager: configured_manager.map_or(Manager::Unknown, Manager::Configured),
            // Start at a random id, so that late replies to the previous holder of a simulator's
            // slot match nothing.
            next_id: random.u32(..),
            random,
            ready: VecDeque::new(),
            sent: FxHashMap::default(),
            backing_off: Vec::new(),
            awaiting_manager: Vec::new(),
            next_deadline: None,
        }
    }

    /// How many more transactions may start. A cancelled one still counts until its attempt ends,
    /// because the responder is still working on it.
    pub fn free_slots(&self) -> usize {
        let waiting = self.ready.len() + self.backing_off.len() + self.awaiting_manager.len();
        self.policy.window.saturating_sub(self.sent.len() + waiting)
    }

    pub fn in_flight(&self) -> usize {
        self.sent.len()
    }

    pub fn start(&mut self, transaction: Transaction<W>) {
        debug_assert!(self.free_slots() > 0);
        self.ready.push_back(transaction);
    }

    pub fn next_deadline(&self) -> Option<Instant> {
        self.next_deadline
    }

    pub fn poll_transmit(&mut self, now: Instant) -> Option<Transmit<'_>> {
        let (mut transaction, to) = loop {
            let transaction = self.ready.pop_front()?;
            if transaction.waiter.is_cancelled() {
                debug!(parent: &transaction.span.0, "cancelled");
            } else if let Some(to) = self.address_of(&transaction) {
                break (transaction, to);
            } else {
                self.awaiting_manager.push(transaction);
            }
        };
        let id = self.unused_id();
        let timeout = self.policy.timeout(transaction.method, transaction.failures);
        debug!(parent: &transaction.span.0, id, %to, ?timeout, "sending");
        transaction.datagram[ID_OFFSET..][..4].copy_from_slice(&id.to_be_bytes());
        self.lower_deadline(now + timeout);
        let attempt = Attempt { transaction, to, deadline: now + timeout };
        let transaction = &self.sent.entry(id).insert_entry(attempt).into_mut().transaction;
        Some(Transmit {
            id,
            class: transaction.class,
            to,
            datagram: &transaction.datagram,
            timeout,
        })
    }

    /// Whether the driver should now ask the port for the subnet manager's address, and pass the
    /// result to [`Self::on_manager_lookup`].
    pub fn poll_manager_lookup(&mut self) -> bool {
        let is_due = matches!(self.manager, Manager::Unknown) && !self.awaiting_manager.is_empty();
        if is_due {
            self.manager = Manager::LookingUp;
        }
        is_due
    }

    pub fn on_manager_lookup(&mut self, now: Instant, found: Result<Address>) {
        self.manager = found.as_ref().map_or(Manager::Unknown, |&address| Manager::Found(address));
        for transaction in std::mem::take(&mut self.awaiting_manager) {
            match &found {
                Ok(_) => self.ready.push_back(transaction),
                // The old manager has just stopped answering, and a standby may be about to take
                // over, so keep retrying.
                Err(error) if transaction.failures > 0 => {
                    self.retry(now, transaction, |_| error.clone());
                }
                Err(error) => finish(transaction, Err(error.clone())),
            }
        }
    }

    pub fn receive(&mut self, now: Instant, reply: Message) {
        let is_awaited = reply.method().is_response()
            && (self.sent.get(&reply.id()))
                .is_some_and(|attempt| attempt.transaction.class.id == reply.class().id);
        let Some(Attempt { transaction, to, .. }) =
            is_awaited.then(|| self.sent.remove(&reply.id())).flatten()
        else {
            return debug!(id = reply.id(), "ignoring a datagram that nobody awaits");
        };
        match ReplyStatus::of(&reply) {
            ReplyStatus::Success => {
                let outcome = check_answers(&transaction, &reply).map(|()| reply);
                finish(transaction, outcome);
            }
            ReplyStatus::Failure(error) => finish(transaction, Err(error)),
            ReplyStatus::Redirect => self.redirect(transaction, &reply),
            ReplyStatus::Busy => self.retry(now, transaction, |transaction| {
                let message = format!("{} is still busy", describe(transaction, to));
                Error::with_status(ErrorKind::Busy, message, reply.header().status.get())
            }),
        }
    }

    /// Records that attempt `id` will get no reply, and retries its transaction or fails it.
    pub fn lost(&mut self, now: Instant, id: u32) {
        let Some(Attempt { mut transaction, to, .. }) = self.sent.remove(&id) else { return };
        let was_redirected = transaction.redirected_to.take().is_some();
        if let (Destination::SubnetManager, Manager::Found(manager)) =
            (&transaction.destination, &self.manager)
            && (was_redirected || manager.lid == to.lid)
        {
            self.manager = Manager::Unknown;
        }
        self.retry(now, transaction, |transaction| {
            let (whom, attempts) = (describe(transaction, to), transaction.failures);
            let plural = if attempts == 1 { "" } else { "s" };
            let message = format!("timed out: no reply from {whom} in {attempts} attempt{plural}");
            Error::new(ErrorKind::TimedOut, message)
        });
    }

    /// Fails the transaction of attempt `id`, because the transport refused to send it. A retry
    /// would be refused too.
    pub fn refused(&mut self, id: u32, error: Error) {
        if let Some(attempt) = self.sent.remove(&id) {
            finish(attempt.transaction, Err(error));
        }
    }

    /// Times out the overdue attempts, and releases the transactions whose backoff has ended.
    pub fn advance(&mut self, now: Instant) {
        let overdue = self.sent.iter().filter(|(_, attempt)| attempt.deadline <= now);
        for id in overdue.map(|(&id, _)| id).collect::<Vec<_>>() {
            self.lost(now, id);
        }
        let due = self.backing_off.extract_if(.., |(until, _)| *until <= now);
        self.ready.extend(due.map(|(_, transaction)| transaction));
        let deadlines = self.sent.values().map(|attempt| attempt.deadline);
        self.next_deadline =
            deadlines.chain(self.backing_off.iter().map(|(until, _)| *until)).min();
    }

    fn address_of(&self, transaction: &Transaction<W>) -> Option<Address> {
        let address = match (transaction.redirected_to, &transaction.destination, &self.manager) {
            (Some(address), ..) | (_, &Destination::Address(address), _) => address,
            (_, Destination::Route(_), _) => Address::PERMISSIVE_LID.into(),
            (.., &(Manager::Configured(address) | Manager::Found(address))) => address,
            (.., Manager::Unknown | Manager::LookingUp) => return None,
        };
        Some(if transaction.class.is_smp() { address.with_queue_pair(0, 0) } else { address })
    }

    fn unused_id(&mut self) -> u32 {
        loop {
            self.next_id = self.next_id.wrapping_add(1);
            if !self.sent.contains_key(&self.next_id) {
                return self.next_id;
            }
        }
    }

    fn redirect(&mut self, mut transaction: Transaction<W>, reply: &Message) {
        if transaction.redirects == MAX_REDIRECTS {
            let message = format!("the request was redirected more than {MAX_REDIRECTS} times");
            return finish(transaction, Err(Error::malformed(message)));
        }
        match ClassPortInfo::from_bytes(reply.data()).and_then(|info| info.redirect_address()) {
            Ok(address) => {
                debug!(parent: &transaction.span.0, to = %address, "redirected");
                transaction.redirected_to = Some(address);
                transaction.redirects += 1;
                self.ready.push_back(transaction);
            }
            Err(error) => finish(transaction, Err(error)),
        }
    }

    fn retry(
        &mut self,
        now: Instant,
        mut transaction: Transaction<W>,
        last_error: impl FnOnce(&Transaction<W>) -> Error,
    ) {
        transaction.failures += 1;
        if transaction.failures > self.policy.retries || transaction.waiter.is_cancelled() {
            let error = last_error(&transaction);
            return finish(transaction, Err(error));
        }
        let backoff = self.policy.backoff(transaction.failures, &mut self.random);
        debug!(parent: &transaction.span.0, ?backoff, "backing off");
        self.lower_deadline(now + backoff);
        self.backing_off.push((now + backoff, transaction));
    }

    fn lower_deadline(&mut self, deadline: Instant) {
        self.next_deadline =
            Some(self.next_deadline.map_or(deadline, |next_deadline| next_deadline.min(deadline)));
    }
}

fn finish<W: Waiter>(transaction: Transaction<W>, outcome: Result<Message>) {
    match &outcome {
        Ok(reply) => debug!(parent: &transaction.span.0, len = reply.as_bytes().len(), "answered"),
        Err(error) => debug!(parent: &transaction.span.0, %error, "failed"),
    }
    transaction.waiter.finish(outcome);
}

fn check_answers<W>(request: &Transaction<W>, reply: &Message) -> Result<()> {
    if reply.attribute() != request.attribute {
        let (got, asked) = (reply.attribute(), request.attribute);
        return Err(Error::malformed(format!("the reply has attribute {got:#x}, not {asked:#x}")));
    }
    if reply.is_truncated {
        return Err(Error::new(
            ErrorKind::Truncated,
            "the reply is truncated: ibsim carries only a table's first 200 bytes; narrow the query",
        ));
    }
    Ok(())
}

fn describe<W>(transaction: &Transaction<W>, to: Address) -> String {
    match &transaction.destination {
        Destination::SubnetManager => format!("the subnet manager at {to}"),
        Destination::Address(_) => to.to_string(),
        route @ Destination::Route(_) => route.to_string(),
    }
}
