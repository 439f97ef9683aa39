//! Hands work to the device. This is where buffers stop being the caller's.

#![allow(unsafe_code)]

use std::ptr::NonNull;
use std::sync::atomic::Ordering;

use super::ledger::Entry;
use super::{QueuePair, Shape, WorkId};
use crate::memory::MAX_LEN;
use crate::provider::{PostError, Posted};
use crate::sync::{Kind, Route, SlotKey};
use crate::{Error, ErrorKind, Failure, Request, RequestKind, Result, Work};

impl QueuePair {
    /// Refuses what the device would, so that the error can name the limit and the queue pair
    /// survives.
    #[inline]
    pub(super) fn check(&self, work: &Work) -> Result<()> {
        if let Some(cause) = self.0.ledger.cause.get() {
            return Err(cause.clone());
        }
        let (requests, receive) = (work.requests(), work.is_receive());
        if !receive && !self.0.connected.load(Ordering::Acquire) {
            return Err(Error::new(ErrorKind::NotConnected, "connect the queue pair first"));
        }
        let depth = self.0.options.send_depth;
        if !receive && !(1..=depth).contains(&requests.len()) {
            return Err(Error::invalid(format!(
                "a batch holds 1 to {depth} requests, the queue pair's `send_depth`, not {}",
                requests.len()
            )));
        }
        requests.iter().try_for_each(|request| self.check_request(request, receive))
    }

    #[inline]
    fn check_request(&self, request: &Request, receive: bool) -> Result<()> {
        let (segments, len) = (request.buffers.len(), request.buffers.total_len());
        let shape = self.0.ledger.shape;
        let problem = if segments > self.0.options.max_segments {
            let limit = self.0.options.max_segments;
            format!(
                "a request has {segments} buffers, and the queue pair's `max_segments` is {limit}"
            )
        } else if request.buffers.iter().any(|buffer| buffer.domain_id() != self.0.domain.id()) {
            "the buffer is from another protection domain; copy it into one from this queue \
             pair's, or share one domain"
                .to_owned()
        } else if receive {
            return Ok(());
        } else if len > MAX_LEN {
            format!("a request of {len} bytes is past the limit of {MAX_LEN}; split it")
        } else if len > request.remote_len as usize {
            let room = request.remote_len;
            format!("{len} bytes do not fit a remote region of {room}; shorten the buffer")
        } else if request.kind == RequestKind::Receive {
            "a receive cannot be part of a batch".to_owned()
        } else if request.kind.fetches() && request.immediate.is_some() {
            "only sends and writes carry immediate data".to_owned()
        } else if shape != Shape::Connected
            || request.kind.is_atomic()
            || request.destination.is_some()
        {
            return shape.check(request, &self.0.domain);
        } else {
            return Ok(());
        };
        Err(Error::invalid(problem))
    }

    /// Posts checked work whose room the caller has taken.
    #[inline]
    pub(super) fn post(
        &self,
        entry: Entry,
        route: Route,
    ) -> Result<(SlotKey, Posted), Failure<Work>> {
        let ledger = &self.0.ledger;
        let kind = entry.work.kind();
        let Ok((key, entry)) = ledger.slots.occupy(entry, route, kind) else {
            unreachable!("each credit has a slot");
        };
        let id = WorkId::new(ledger.index, key);
        // SAFETY: the slot cannot complete, and so cannot be taken, before it has been posted.
        let work = &unsafe { entry.as_ref() }.work;
        ledger.tally.posted(key.index, work);
        let requests = NonNull::from(work.requests());
        // SAFETY: the slot keeps the requests and their buffers, out of every user's reach, until
        // the device completes `id`, refuses all of them (see `retract`), or has destroyed the
        // queue pair. `check` has limited the number of requests and of buffers.
        let posted = unsafe {
            if kind == Kind::Receive {
                self.0.provider.post_receive(requests.cast(), id).map(|()| Posted::Now)
            } else {
                self.0.provider.post_send(requests, id)
            }
        };
        match posted {
            Ok(posted) => Ok((key, posted)),
            Err(error) => Err(self.retract(key, error)),
        }
    }

    #[cold]
    fn retract(&self, key: SlotKey, PostError { error, partly }: PostError) -> Failure<Work> {
        let ledger = &self.0.ledger;
        if partly {
            // What was accepted is unsignalled, so nothing will say when it has finished.
            self.strand(&error);
            self.abandon(key.index);
            return Failure::empty_handed(error);
        }
        ledger.slots.in_flight(key).map(|slot| slot.complete());
        ledger.changed.notify();
        match ledger.collect(key.index) {
            Some((_, Ok(completion))) => Failure::new(error, completion.into_work()),
            _ => Failure::empty_handed(error),
        }
    }

    /// Leaves a slot to the drainer, which counts as a waiter so that the buffers do come back.
    #[cold]
    pub(super) fn abandon(&self, index: u16) {
        let demand = &self.shared_queue().demand;
        demand.enter();
        if !self.0.ledger.slots.abandon(index) {
            drop(self.0.ledger.collect(index));
            demand.leave();
        }
    }
}
