//! Requests that wait to be posted together, behind one doorbell.

use super::operation::{Operation, refuse_receive};
use super::slot::Summary;
use super::work_queues::WorkQueues;
use crate::error::Result;
use crate::sync::Permit;
use crate::work::{Failure, Request, Work, WorkKind};

/// Longer chains save little more, and delay their first request.
pub(super) const MAX_CHAIN: usize = 32;

/// It is boxed, so that success costs no more than a register.
pub(super) type Refused = Box<Failure<Work>>;

/// Checked requests, in order.
pub(super) struct Chain {
    requests: Vec<Request>,
    kind: WorkKind,
    bytes: u64,
}

impl Chain {
    pub fn new() -> Self {
        Self::reusing(Vec::new())
    }

    /// `requests` must be empty.
    pub fn reusing(requests: Vec<Request>) -> Self {
        Self { requests, kind: WorkKind::Probe, bytes: 0 }
    }

    /// The `Vec` of an empty chain, if it is worth reusing.
    pub fn into_spare(self) -> Option<Vec<Request>> {
        (self.requests.capacity() > 0).then_some(self.requests)
    }

    #[inline(always)]
    pub fn len(&self) -> usize {
        self.requests.len()
    }

    #[inline(always)]
    pub fn is_empty(&self) -> bool {
        self.requests.is_empty()
    }

    /// Appends `request`, unless `queues` could not post it. It is checked where it lies in the chain,
    /// so that the usual one is moved just once.
    #[inline(always)]
    pub fn push_one(&mut self, queues: &WorkQueues, request: Request) -> Result<(), Refused> {
        let request = self.requests.push_mut(request);
        match queues.rules.check_usual_request(request) {
            Some(kind) if kind != WorkKind::Receive && queues.is_working() => {
                if self.kind != WorkKind::Message {
                    self.kind = kind;
                }
                self.bytes += request.buffers.single().map_or(0, |buffer| buffer.len() as u64);
                Ok(())
            }
            _ => self.push_last_again(queues),
        }
    }

    #[cold]
    fn push_last_again(&mut self, queues: &WorkQueues) -> Result<(), Refused> {
        let last = self.requests.pop().expect("a request was pushed just now");
        self.push(queues, last.into()).map_err(Box::new)
    }

    /// Appends `work`, unless `queues` could not post it.
    #[inline(never)]
    pub fn push(&mut self, queues: &WorkQueues, work: Work) -> Result<(), Failure<Work>> {
        let summary = match queues.check(&work) {
            Ok(summary) if summary.kind != WorkKind::Receive => summary,
            refused => {
                return Err(Failure::new(refused.err().unwrap_or_else(refuse_receive), work));
            }
        };
        self.kind = match (self.kind, summary.kind) {
            (_, kind) if self.is_empty() => kind,
            (WorkKind::Message, _) | (_, WorkKind::Message) => WorkKind::Message,
            _ => WorkKind::OneSided,
        };
        self.bytes += summary.bytes;
        match work.into_single() {
            Ok(request) => self.requests.push(request),
            Err(batch) => self.requests.extend(batch),
        }
        Ok(())
    }

    /// Leaves the first `len` requests, and returns the rest in `spare`, which must be empty.
    #[cold]
    pub fn split_off(&mut self, len: usize, spare: Vec<Request>) -> Self {
        let mut rest = Self::reusing(spare);
        rest.requests.extend(self.requests.drain(len..));
        for chain in [self, &mut rest].into_iter().filter(|chain| !chain.is_empty()) {
            Summary { kind: chain.kind, bytes: chain.bytes, .. } = Summary::of(&chain.requests);
        }
        rest
    }

    /// Empties the chain. A batch takes the chain's `Vec` with it, and `spare` gives the next one.
    #[inline]
    pub fn take(&mut self, spare: impl FnOnce() -> Option<Vec<Request>>) -> (Work, Summary) {
        let bytes = std::mem::take(&mut self.bytes);
        let kind = std::mem::replace(&mut self.kind, WorkKind::Probe);
        let summary = Summary { kind, requests: self.len(), bytes };
        let work = match self.requests.pop_if(|_| summary.requests == 1) {
            Some(only) => only.into(),
            None => {
                let next = spare().unwrap_or_else(|| Vec::with_capacity(MAX_CHAIN));
                std::mem::replace(&mut self.requests, next).into()
            }
        };
        (work, summary)
    }

    /// Posts the chain, for all of whose requests the caller has taken room. If the device refuses
    /// it, the queue pair fails, because later requests must not be carried out in its place.
    #[inline]
    pub fn post<'a>(
        &mut self,
        queues: &'a WorkQueues,
        permit: Permit,
        spare: impl FnOnce() -> Option<Vec<Request>>,
    ) -> Result<Operation<'a>, Failure<Work>> {
        let (work, summary) = self.take(spare);
        Operation::start(queues, work, summary, permit)
            .inspect_err(|failure| queues.fail(failure.error().clone()))
    }
}
