//! An embedded reliable connected queue pair. It enters an engine only when it connects, because
//! its UDP port depends on the peer.

#![allow(unsafe_code)]

use std::collections::BTreeSet;
use std::net::SocketAddr;
use std::ptr::NonNull;
use std::sync::{Arc, Mutex, MutexGuard, OnceLock};

use super::completion_queue::CompletionQueue;
use super::device;
use super::link::DEVICE_STATS;
use super::posting::{each_of, spans_of};
use super::shared_receives::SharedReceives;
use super::udp::{UdpLink, UdpPort};
use crate::address::{Endpoint, Lid, LinkLayer, Mtu, Path};
use crate::buffer::Span;
use crate::description::Counters;
use crate::error::{Error, ErrorKind, Result};
use crate::host;
use crate::options::QueuePairOptions;
use crate::provider::api::{self, PostError};
use crate::sync::lock;
use crate::transport::{
    Engine, Fault, Flow, KeyTable, PairSettings, Retries, SendRequest, SharedReceiveQueue,
    TransportStats,
};
use crate::wire::extensions::{Extensions, Features};
use crate::wire::roce::{Destination, MASK_24};
use crate::work::{Posted, RawCompletion, Reason, Request, Status, WorkId};

/// The numbers of this process's connected queue pairs.
static NUMBERS: Mutex<BTreeSet<u32>> = Mutex::new(BTreeSet::new());

/// What the two ends have agreed on, by hand or through the connection manager.
pub(super) struct Agreement {
    pub flow: Flow,
    pub remote_number: u32,
    pub send_psn: u32,
    pub receive_psn: u32,
    pub mtu: Mtu,
    /// How many READs the peer serves at once.
    pub peer_read_depth: u8,
    pub peer: Extensions,
}

/// What the queue pair holds until it connects.
#[derive(Default)]
struct Unconnected {
    receives: Vec<(WorkId, Vec<Span>)>,
    has_failed: bool,
    /// The port that the queue pair's endpoint names.
    advertised: Option<Arc<UdpPort>>,
}

pub(crate) struct QueuePair {
    pub(super) number: u32,
    pub(super) first_psn: u32,
    pub(super) options: QueuePairOptions,
    pub(super) queue: Arc<CompletionQueue>,
    stats: Arc<TransportStats>,
    /// The queue pair's memory windows, and through them its domain's regions.
    pub(super) keys: Arc<KeyTable>,
    shared_receives: Option<Arc<SharedReceiveQueue>>,
    /// This is set when the queue pair connects, while `unconnected` is locked.
    link: OnceLock<Arc<UdpLink>>,
    unconnected: Mutex<Unconnected>,
}

impl QueuePair {
    pub(super) fn new(
        keys: &Arc<KeyTable>,
        queue: &Arc<CompletionQueue>,
        options: &QueuePairOptions,
        shared: Option<&SharedReceives>,
    ) -> Result<Self> {
        device::check_port(options)?;
        // Both are random, so that a late packet for an earlier queue pair matches no new one, and
        // so that a stranger has to guess them.
        let (number, first_psn) = loop {
            let random = host::random()?;
            let number = random as u32 & MASK_24;
            if (2..MASK_24).contains(&number) && lock(&NUMBERS).insert(number) {
                break (number, (random >> 40) as u32);
            }
        };
        Ok(Self {
            number,
            first_psn,
            options: options.clone(),
            queue: queue.clone(),
            stats: Arc::new(TransportStats::new(Some(&DEVICE_STATS))),
            keys: KeyTable::for_queue_pair(keys),
            shared_receives: shared.map(|shared| shared.receives.for_queue_pair()),
            link: OnceLock::new(),
            unconnected: Mutex::default(),
        })
    }

    pub(super) fn read_depth(&self) -> u8 {
        self.options.read_depth.unwrap_or(QueuePairOptions::MAX_READS)
    }

    /// Makes the queue pair ready to send and receive through `port`.
    pub(super) fn activate(&self, port: &Arc<UdpPort>, agreement: Agreement) -> Result<()> {
        let mut unconnected = lock(&self.unconnected);
        if unconnected.has_failed || self.link.get().is_some() {
            let message = "the queue pair cannot connect any more";
            return Err(Error::new(ErrorKind::QueuePairFailed, message));
        }
        let may_steer = agreement.peer.features.contains(Features::STEERING);
        let (link, options) = (self.queue.attach_port(port, may_steer)?, &self.options);
        let settings = PairSettings {
            number: self.number,
            flow: Flow { socket_index: agreement.peer.socket_index, ..agreement.flow },
            remote_number: agreement.remote_number,
            send_psn: agreement.send_psn,
            receive_psn: agreement.receive_psn,
            mtu: agreement.mtu.bytes(),
            read_depth: agreement.peer_read_depth.min(self.read_depth()),
            peer_timeout: options.total_timeout(),
            retries: Retries {
                on_timeout: options.retry_count,
                on_rnr: Some(options.rnr_retries()).filter(|&n| n != QueuePairOptions::RNR_RETRIES),
                rnr_timer: options.rnr_timer_code(),
            },
            peer: agreement.peer,
            send_depth: options.send_depth,
            receive_depth: options.receive_depth,
            max_segments: options.max_segments,
            keys: self.keys.clone(),
            stats: self.stats.clone(),
            shared_receives: self.shared_receives.clone(),
        };
        link.post(|Engine { rc, output, .. }| {
            rc.add(settings);
            output.completions.reserve(options.room());
            for (id, spans) in std::mem::take(&mut unconnected.receives) {
                rc.post_receive(self.number, id, spans, output);
            }
        });
        link.add_route(Destination::Connected(self.number));
        let _ = self.link.set(link);
        Ok(())
    }

    /// The socket of its port at which the queue pair wants its packets, once it is active.
    pub(super) fn socket_index(&self) -> u8 {
        self.link.get().map_or(0, |link| link.socket_index())
    }

    /// Returns the link, or else the lock that keeps the queue pair from connecting meanwhile.
    #[inline]
    fn link_or_lock(&self) -> Result<&UdpLink, MutexGuard<'_, Unconnected>> {
        if let Some(link) = self.link.get() {
            return Ok(link);
        }
        let unconnected = lock(&self.unconnected);
        self.link.get().map(Arc::as_ref).ok_or(unconnected)
    }

    /// Flushes the receives of a queue pair that has failed without ever connecting.
    #[cold]
    fn flush_unconnected(&self, mut unconnected: MutexGuard<'_, Unconnected>) {
        let ring = &self.queue.ring;
        for (id, _) in unconnected.receives.drain(..) {
            ring.push(RawCompletion::of(id, Status::FLUSHED), ring.time());
        }
        drop(unconnected);
        ring.notify();
    }
}

impl api::ConnectedPair for QueuePair {
    fn endpoint(&self) -> Result<Endpoint> {
        let (local, mtu) = device::source(&self.options)?;
        let port = self.queue.outgoing_port(local)?;
        let udp_port = Some(port.address().port());
        lock(&self.unconnected).advertised = Some(port);
        Ok(Endpoint {
            number: self.number,
            first_psn: self.first_psn,
            gid: local.ip().into(),
            lid: Lid::new(0),
            mtu,
            reads: self.read_depth(),
            udp_port,
            link_layer: LinkLayer::Ethernet,
            path: Path::default(),
        })
    }

    fn connect(&self, local: &Endpoint, peer: &Endpoint) -> Result<()> {
        device::check_partition(peer.path.p_key)?;
        let advertised = lock(&self.unconnected).advertised.clone();
        let own = advertised.ok_or_else(|| Error::invalid("the queue pair has no endpoint"))?;
        let mut source: SocketAddr = own.address();
        let port = if peer.udp_port.is_some() { own } else { UdpPort::standard(source)? };
        source.set_port(port.address().port());
        let remote = device::peer_of(source, peer.gid.to_ip(), peer.udp_port);
        let traffic_class = peer.path.or_traffic_class(self.options.traffic_class).traffic_class;
        let agreement = Agreement {
            flow: Flow { traffic_class, ..Flow::new(source, remote) },
            remote_number: peer.number,
            send_psn: local.first_psn,
            receive_psn: peer.first_psn,
            mtu: local.mtu_towards(peer),
            peer_read_depth: peer.reads,
            peer: Extensions::default(),
        };
        self.activate(&port, agreement)
    }

    fn add_counters(&self, counters: &mut Counters) {
        self.stats.report(counters);
    }

    fn pause_shared_receives(&self, is_paused: bool) -> Result<()> {
        self.shared_receives.iter().for_each(|shared| shared.pause(is_paused));
        Ok(())
    }
}

impl api::QueuePair for QueuePair {
    fn number(&self) -> u32 {
        self.number
    }

    #[inline(never)]
    unsafe fn post_send(
        &self,
        requests: NonNull<[Request]>,
        id: WorkId,
    ) -> Result<Posted, PostError> {
        let Some(link) = self.link.get() else {
            let error = Error::new(ErrorKind::NotConnected, "the queue pair is not connected");
            return Err(PostError { error, partly: false });
        };
        // SAFETY: the caller lends the requests, and the last completes after it has been read.
        let requests = unsafe { each_of(requests, id) }.map(|(request, id, signalled, spans)| {
            let request = SendRequest {
                id,
                signalled,
                fenced: request.is_fenced(),
                kind: request.kind,
                remote_address: request.remote_address,
                remote_key: request.remote_key,
                immediate: request.immediate,
                operands: request.operands,
            };
            (request, spans)
        });
        Ok(link.post(|engine| engine.rc.post_send(self.number, requests, &mut engine.output)))
    }
}

impl api::ReceiveQueue for QueuePair {
    #[inline(never)]
    unsafe fn post_receive(&self, request: NonNull<Request>, id: WorkId) -> Result<(), PostError> {
        // SAFETY: the caller lends the buffers, and the request is read before it can complete.
        let spans = unsafe { spans_of(request.as_ref()) };
        match self.link_or_lock() {
            Ok(link) => {
                link.post(|Engine { rc, output, .. }| {
                    rc.post_receive(self.number, id, spans, output)
                });
            }
            Err(mut unconnected) => {
                unconnected.receives.push((id, spans.collect()));
                if unconnected.has_failed {
                    self.flush_unconnected(unconnected);
                }
            }
        }
        Ok(())
    }

    fn fail(&self) -> Result<()> {
        match self.link_or_lock() {
            Ok(link) => link.run(|state, _| {
                let Engine { rc, output, .. } = &mut state.engine;
                rc.fail(self.number, Fault::flush(Reason::Unstated), output);
            }),
            Err(mut unconnected) => {
                unconnected.has_failed = true;
                self.flush_unconnected(unconnected);
            }
        }
        Ok(())
    }

    unsafe fn destroy(&mut self) -> Result<()> {
        // Failing first sends the acknowledgement that may have been delayed.
        self.fail()?;
        if let Some(link) = self.link.take() {
            link.remove_route(Destination::Connected(self.number));
            link.post(|engine| engine.rc.remove(self.number));
            self.queue.detach(&link);
        }
        lock(&NUMBERS).remove(&self.number);
        Ok(())
    }
}
