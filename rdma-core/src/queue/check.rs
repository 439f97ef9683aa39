//! Refuses what the device would, so that the error can name the limit and the queue pair survives.

use std::sync::atomic::Ordering;

use super::{QueuePair, Shape};
use crate::sync::Kind;
use crate::{Buffers, Error, ErrorKind, Request, RequestKind, Result, Work};

/// What is known of work that has passed.
#[derive(Clone, Copy)]
pub(super) struct Summary {
    pub kind: Kind,
    pub requests: usize,
    pub bytes: u64,
}

impl QueuePair {
    #[inline(always)]
    pub(super) fn check(&self, work: &Work) -> Result<Summary> {
        match self.recognise(work) {
            Some(summary) => Ok(summary),
            None => self.examine(work),
        }
    }

    /// Passes the usual work quickly: a connection's requests of one buffer each.
    #[inline(always)]
    fn recognise(&self, work: &Work) -> Option<Summary> {
        let (pair, requests) = (&*self.0, work.requests());
        let usable = pair.connected.load(Ordering::Acquire) && pair.ledger.cause.get().is_none();
        let fits = (1..=pair.options.send_depth).contains(&requests.len());
        if !(usable && fits && pair.ledger.shape == Shape::Connected) {
            return None;
        }
        let mut summary = Summary { kind: Kind::OneSided, requests: requests.len(), bytes: 0 };
        for request in requests {
            let buffer = request.buffers.single()?;
            match request.kind {
                RequestKind::Write => {}
                RequestKind::Send => summary.kind = Kind::Message,
                RequestKind::Read if request.immediate.is_none() => {}
                RequestKind::Receive if work.is_receive() => summary.kind = Kind::Receive,
                _ => return None,
            }
            let is_ours = buffer.domain_id() == pair.domain.id() && request.destination.is_none();
            if !is_ours || buffer.len() > pair.request_len.min(request.remote_len as usize) {
                return None;
            }
            summary.bytes += buffer.len() as u64;
        }
        Some(summary)
    }

    /// Passes the usual receive quickly: one buffer.
    #[inline(always)]
    pub(super) fn recognise_receive(&self, buffers: &Buffers) -> Option<Summary> {
        let (pair, buffer) = (&*self.0, buffers.single()?);
        (buffer.domain_id() == pair.domain.id() && pair.ledger.cause.get().is_none())
            .then_some(Summary { kind: Kind::Receive, requests: 1, bytes: 0 })
    }

    #[inline(never)]
    fn examine(&self, work: &Work) -> Result<Summary> {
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
        requests.iter().try_for_each(|request| self.check_request(request, receive))?;
        let bytes = requests.iter().map(|request| request.buffers.total_len() as u64).sum();
        Ok(Summary { kind: work.kind(), requests: requests.len(), bytes })
    }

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
        } else if len > self.0.request_len {
            let (limit, device) = (self.0.request_len, self.0.domain.device().name());
            format!("a request of {len} bytes is past the limit of {limit} on {device}; split it")
        } else if len > request.remote_len as usize {
            let room = request.remote_len;
            format!("{len} bytes do not fit a remote region of {room}; shorten the buffer")
        } else if request.kind == RequestKind::Receive {
            "a receive cannot be part of a batch".to_owned()
        } else if request.kind.fetches() && request.immediate.is_some() {
            "only sends and writes carry immediate data".to_owned()
        } else if shape != Shape::Connected && request.is_fenced() {
            "only a connected queue pair has READs for a fence to wait for".to_owned()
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
}
