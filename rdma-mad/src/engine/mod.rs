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
use tracing::{Span, debug};

pub(crate) use policy::Policy;

use crate::attributes::ClassPortInfo;
use crate::message::{Address, Class, Destination, Message, Method, Request, Verdict};
use crate::{Error, ErrorKind, Result};

const MAX_REDIRECTS: u8 = 4;
const ID_AT: usize = std::mem::offset_of!(MadHeader, transaction_id) + 4;

/// Whoever takes a transaction's outcome.
pub(crate) trait Waiter {
    fn has_left(&self) -> bool;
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
    /// Where a redirect sent it, until an attempt there goes unanswered.
    detour: Option<Address>,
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
        Ok(Self {
            waiter,
            span: tracing::debug_span!("mad", class = class.id, ?method, attribute, %destination),
            class,
            method,
            attribute,
            datagram,
            destination,
            detour: None,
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

enum Manager {
    Named(Address),
    Found(Address),
    Unknown,
    Sought,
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
    paused: Vec<(Instant, Transaction<W>)>,
    awaiting_manager: Vec<Transaction<W>>,
    /// No later than the earliest deadline. Replies leave it alone, so that the timer behind it is
    /// seldom set.
    alarm: Option<Instant>,
}

impl<W: Waiter> Engine<W> {
    pub fn new(policy: Policy, named_manager: Option<Address>, seed: u64) -> Self {
        let mut random = fastrand::Rng::with_seed(seed);
        Self {
            policy,
            manager: named_manager.map_or(Manager::Unknown, Manager::Named),
            // Replies meant for the last holder of a simulator's slot must not match.
            next_id: random.u32(..),
            random,
            ready: VecDeque::new(),
            sent: FxHashMap::default(),
            paused: Vec::new(),
            awaiting_manager: Vec::new(),
            alarm: None,
        }
    }

    /// How many more transactions may start. One whose waiter has left counts until its attempt
    /// ends, since the responder still has it in hand.
    pub fn room(&self) -> usize {
        let waiting = self.ready.len() + self.paused.len() + self.awaiting_manager.len();
        self.policy.window.saturating_sub(self.sent.len() + waiting)
    }

    pub fn in_flight(&self) -> usize {
        self.sent.len()
    }

    pub fn start(&mut self, transaction: Transaction<W>) {
        debug_assert!(self.room() > 0);
        self.ready.push_back(transaction);
    }

    pub fn alarm(&self) -> Option<Instant> {
        self.alarm
    }

    pub fn poll_transmit(&mut self, now: Instant) -> Option<Transmit<'_>> {
        let (mut transaction, to) = loop {
            let transaction = self.ready.pop_front()?;
            if transaction.waiter.has_left() {
                debug!(parent: &transaction.span, "cancelled");
            } else if let Some(to) = self.address_of(&transaction) {
                break (transaction, to);
            } else {
                self.awaiting_manager.push(transaction);
            }
        };
        let id = self.fresh_id();
        let timeout = self.policy.timeout(transaction.method, transaction.failures);
        debug!(parent: &transaction.span, id, %to, ?timeout, "sending");
        transaction.datagram[ID_AT..][..4].copy_from_slice(&id.to_be_bytes());
        self.wake_by(now + timeout);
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

    /// Whether to ask the port for its subnet manager now, and report to [`Self::manager_found`].
    pub fn poll_seek_manager(&mut self) -> bool {
        let is_due = matches!(self.manager, Manager::Unknown) && !self.awaiting_manager.is_empty();
        if is_due {
            self.manager = Manager::Sought;
        }
        is_due
    }

    pub fn manager_found(&mut self, now: Instant, found: Result<Address>) {
        self.manager = found.as_ref().map_or(Manager::Unknown, |&address| Manager::Found(address));
        for transaction in std::mem::take(&mut self.awaiting_manager) {
            match &found {
                Ok(_) => self.ready.push_back(transaction),
                // The manager has just fallen silent, and its successor may be on the way.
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
        match Verdict::of(&reply) {
            Verdict::Success => {
                let outcome = check_answers(&transaction, &reply).map(|()| reply);
                finish(transaction, outcome);
            }
            Verdict::Failure(error) => finish(transaction, Err(error)),
            Verdict::Redirect => self.redirect(transaction, &reply),
            Verdict::Busy => self.retry(now, transaction, |transaction| {
                let message = format!("{} is still busy", describe(transaction, to));
                Error::with_status(ErrorKind::Busy, message, reply.header().status.get())
            }),
        }
    }

    /// No reply to this attempt will come.
    pub fn lost(&mut self, now: Instant, id: u32) {
        let Some(Attempt { mut transaction, to, .. }) = self.sent.remove(&id) else { return };
        let was_redirected = transaction.detour.take().is_some();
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

    /// The transport cannot send this attempt, and would not send another.
    pub fn refused(&mut self, id: u32, error: Error) {
        if let Some(attempt) = self.sent.remove(&id) {
            finish(attempt.transaction, Err(error));
        }
    }

    pub fn advance(&mut self, now: Instant) {
        let overdue = self.sent.iter().filter(|(_, attempt)| attempt.deadline <= now);
        for id in overdue.map(|(&id, _)| id).collect::<Vec<_>>() {
            self.lost(now, id);
        }
        let rested = self.paused.extract_if(.., |(until, _)| *until <= now);
        self.ready.extend(rested.map(|(_, transaction)| transaction));
        let deadlines = self.sent.values().map(|attempt| attempt.deadline);
        self.alarm = deadlines.chain(self.paused.iter().map(|(until, _)| *until)).min();
    }

    fn address_of(&self, transaction: &Transaction<W>) -> Option<Address> {
        let address = match (transaction.detour, &transaction.destination, &self.manager) {
            (Some(address), ..) | (_, &Destination::Address(address), _) => address,
            (_, Destination::Route(_), _) => Address::PERMISSIVE_LID.into(),
            (.., &(Manager::Named(address) | Manager::Found(address))) => address,
            (.., Manager::Unknown | Manager::Sought) => return None,
        };
        Some(if transaction.class.is_smp() { address.with_queue_pair(0, 0) } else { address })
    }

    fn fresh_id(&mut self) -> u32 {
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
        match ClassPortInfo::from_bytes(reply.data()).and_then(|info| Address::redirected(&info)) {
            Ok(address) => {
                debug!(parent: &transaction.span, to = %address, "redirected");
                transaction.detour = Some(address);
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
        if transaction.failures > self.policy.retries || transaction.waiter.has_left() {
            let error = last_error(&transaction);
            return finish(transaction, Err(error));
        }
        let pause = self.policy.pause(transaction.failures, &mut self.random);
        debug!(parent: &transaction.span, ?pause, "backing off");
        self.wake_by(now + pause);
        self.paused.push((now + pause, transaction));
    }

    fn wake_by(&mut self, deadline: Instant) {
        self.alarm = Some(self.alarm.map_or(deadline, |alarm| alarm.min(deadline)));
    }
}

fn finish<W: Waiter>(transaction: Transaction<W>, outcome: Result<Message>) {
    match &outcome {
        Ok(reply) => debug!(parent: &transaction.span, len = reply.as_bytes().len(), "answered"),
        Err(error) => debug!(parent: &transaction.span, %error, "failed"),
    }
    transaction.waiter.finish(outcome);
}

fn check_answers<W>(request: &Transaction<W>, reply: &Message) -> Result<()> {
    if reply.attribute() != request.attribute {
        let (got, asked) = (reply.attribute(), request.attribute);
        return Err(Error::malformed(format!("the reply has attribute {got:#x}, not {asked:#x}")));
    }
    if reply.is_cut {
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
