//! Refuses what the device would, so that the error can name the limit and the queue pair survives.

use super::pair_type::QueuePairType;
use super::slot::Summary;
use crate::buffer::Buffers;
use crate::description::Capabilities;
use crate::error::{Error, ErrorKind, Result};
use crate::memory::ProtectionDomain;
use crate::options::QueuePairOptions;
use crate::work::{Request, RequestKind, Work, WorkKind};

const ETHERNET_HEADER_LEN: usize = 14;

/// What one queue pair takes.
pub(super) struct Rules {
    pub domain: ProtectionDomain,
    pub send_depth: usize,
    domain_id: u32,
    pair_type: QueuePairType,
    max_segments: usize,
    request_len: usize,
}

impl Rules {
    pub fn new(
        domain: &ProtectionDomain,
        pair_type: QueuePairType,
        options: &QueuePairOptions,
    ) -> Self {
        let QueuePairOptions { send_depth, max_segments, .. } = *options;
        let request_len = domain.device().limits().request_len();
        let (domain, domain_id) = (domain.clone(), domain.id());
        Self { domain, send_depth, domain_id, pair_type, max_segments, request_len }
    }

    /// Passes the usual work quickly: a connection's requests of one buffer each. `None` means
    /// only that the work needs the full [`check`](Self::check).
    #[inline(always)]
    pub fn check_usual(&self, work: &Work) -> Option<Summary> {
        if self.pair_type != QueuePairType::Connected || self.send_depth == 0 {
            return None;
        }
        let Some(request) = work.single() else { return self.check_usual_batch(work) };
        let (kind, bytes) = (self.check_usual_request(request)?, request.buffers.single()?.len());
        Some(Summary { kind, requests: 1, bytes: bytes as u64 })
    }

    #[inline(never)]
    fn check_usual_batch(&self, work: &Work) -> Option<Summary> {
        let requests = work.requests();
        if !(1..=self.send_depth).contains(&requests.len()) {
            return None;
        }
        let mut summary = Summary { kind: WorkKind::OneSided, requests: requests.len(), bytes: 0 };
        for request in requests {
            match self.check_usual_request(request)? {
                WorkKind::OneSided => {}
                WorkKind::Receive => return None,
                kind => summary.kind = kind,
            }
            summary.bytes += request.buffers.single()?.len() as u64;
        }
        Some(summary)
    }

    /// Passes one request of the usual work quickly, on a connected queue pair.
    #[inline(always)]
    pub fn check_usual_request(&self, request: &Request) -> Option<WorkKind> {
        let buffer = request.buffers.single()?;
        let kind = match request.kind {
            RequestKind::Write => WorkKind::OneSided,
            RequestKind::Send => WorkKind::Message,
            RequestKind::Read if request.immediate.is_none() => WorkKind::OneSided,
            RequestKind::Receive => WorkKind::Receive,
            _ => return None,
        };
        let is_ours = buffer.domain_id() == self.domain_id && request.destination.is_none();
        (is_ours && buffer.len() <= self.request_len.min(request.remote_len as usize))
            .then_some(kind)
    }

    /// Passes the usual receive quickly: one buffer.
    #[inline(always)]
    pub fn check_usual_receive(&self, buffers: &Buffers) -> Option<Summary> {
        let summary = Summary { kind: WorkKind::Receive, requests: 1, bytes: 0 };
        (buffers.single()?.domain_id() == self.domain_id).then_some(summary)
    }

    pub fn check(&self, work: &Work) -> Result<Summary> {
        let (requests, is_receive, depth) = (work.requests(), work.is_receive(), self.send_depth);
        if !is_receive && !(1..=depth).contains(&requests.len()) {
            return Err(Error::invalid(format!(
                "a batch holds 1 to {depth} requests, the queue pair's `send_depth`, not {}",
                requests.len()
            )));
        }
        requests.iter().try_for_each(|request| self.check_request(request, is_receive))?;
        Ok(Summary::of(requests))
    }

    fn check_request(&self, request: &Request, is_receive: bool) -> Result<()> {
        let (segments, len) = (request.buffers.len(), request.buffers.total_len());
        let is_connected = self.pair_type == QueuePairType::Connected;
        let problem = if segments > self.max_segments {
            let limit = self.max_segments;
            format!(
                "a request has {segments} buffers, and the queue pair's `max_segments` is {limit}"
            )
        } else if request.buffers.iter().any(|buffer| buffer.domain_id() != self.domain.id()) {
            "the buffer is from another protection domain; copy it into one from this queue \
             pair's, or share one domain"
                .to_owned()
        } else if is_receive {
            return Ok(());
        } else if len > self.request_len {
            let (limit, device) = (self.request_len, self.domain.device().name());
            format!("a request of {len} bytes is past the limit of {limit} on {device}; split it")
        } else if len > request.remote_len as usize {
            let room = request.remote_len;
            format!("{len} bytes do not fit a remote region of {room}; shorten the buffer")
        } else if request.kind == RequestKind::Receive {
            "a receive cannot be part of a batch".to_owned()
        } else if request.kind.fetches() && request.immediate.is_some() {
            "only sends and writes carry immediate data".to_owned()
        } else if !is_connected && request.is_fenced() {
            "only a connected queue pair has READs for a fence to wait for".to_owned()
        } else if !is_connected || request.kind.is_atomic() || request.destination.is_some() {
            return self.check_for_type(request);
        } else {
            return Ok(());
        };
        Err(Error::invalid(problem))
    }

    /// Checks every request but a connection's sends, writes and reads.
    fn check_for_type(&self, request: &Request) -> Result<()> {
        let len = request.buffers.total_len();
        let domain = &self.domain;
        let problem = match (self.pair_type, request.kind, &request.destination) {
            (QueuePairType::Datagrams(mtu), RequestKind::Send, Some(_)) if len > mtu.bytes() => {
                let message = format!("a datagram holds {mtu} bytes on this port, not {len}");
                return Err(Error::new(ErrorKind::MessageTooLarge, message));
            }
            (QueuePairType::Datagrams(_), RequestKind::Send, Some(handle))
                if handle.domain_id() == domain.id() =>
            {
                return Ok(());
            }
            (QueuePairType::Datagrams(_), RequestKind::Send, Some(_)) => {
                "the address handle is from another protection domain"
            }
            (QueuePairType::Datagrams(_), RequestKind::Send, None) => {
                "a datagram needs a destination; add one with `Request::to`"
            }
            (_, _, Some(_)) => "only a datagram's send takes an address handle",
            (QueuePairType::Frames, RequestKind::Send, _) if request.immediate.is_some() => {
                "a frame cannot carry immediate data"
            }
            (QueuePairType::Frames, RequestKind::Send, _) if len < ETHERNET_HEADER_LEN => {
                "a frame starts with its Ethernet header, of 14 bytes"
            }
            (QueuePairType::Frames, RequestKind::Send, _) => return Ok(()),
            (QueuePairType::Connected, ..) => return check_atomic(request, domain),
            _ => "without a connection there are only sends",
        };
        Err(Error::invalid(problem))
    }
}

fn check_atomic(request: &Request, domain: &ProtectionDomain) -> Result<()> {
    domain.device().info().require(Capabilities::ATOMICS)?;
    let (len, address) = (request.buffers.total_len(), request.remote_address);
    if len != 8 {
        return Err(Error::invalid(format!("an atomic operation's result is 8 bytes, not {len}")));
    }
    if address % 8 != 0 {
        let message =
            format!("an atomic operation needs an address aligned to 8, not {address:#x}");
        return Err(Error::invalid(message));
    }
    Ok(())
}
