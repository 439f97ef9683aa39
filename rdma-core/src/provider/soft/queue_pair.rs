//! An embedded reliable connected queue pair. It gets its link only when it connects, because that
//! depends on the peer.

#![allow(unsafe_code)]

use std::collections::BTreeSet;
use std::net::SocketAddr;
use std::ptr::NonNull;
use std::sync::{Arc, Mutex, MutexGuard, OnceLock};

use super::activation::{Agreement, Joining};
use super::completion_queue::CompletionQueue;
use super::device;
use super::link::DEVICE_STATS;
use super::posting::{each_of, spans_of};
use super::shared_receives::SharedReceives;
use super::shm::{Channel, JoinRequest, Rendezvous};
use super::udp::{CmChannel, UdpLink, UdpPort};
use crate::address::{Endpoint, Lid, LinkLayer, Path};
use crate::buffer::Span;
use crate::description::{Counters, DataPath};
use crate::error::{Error, ErrorKind, Result};
use crate::host;
use crate::options::{QueuePairOptions, SharedMemory};
use crate::provider::api::{self, ChainedReceive, PostError};
use crate::sync::lock;
use crate::transport::{
    Engine, Fault, Flow, KeyTable, SendRequest, SharedReceiveQueue, TransportStats,
};
use crate::wire::extensions::Extensions;
use crate::wire::roce::{Destination, MASK_24};
use crate::work::{Posted, RawCompletion, Reason, Request, Status, WorkId};

/// The numbers of this process's connected queue pairs.
static NUMBERS: Mutex<BTreeSet<u32>> = Mutex::new(BTreeSet::new());

pub(super) enum ActiveLink {
    Udp(Arc<UdpLink>),
    SharedMemory(Channel),
}

/// Requests with their buffers.
pub(super) type Kept<T> = Vec<(T, Vec<Span>)>;

/// What the queue pair holds until it has its link.
#[derive(Default)]
pub(super) struct Inactive {
    pub receives: Kept<WorkId>,
    /// There are sends only while `joining`.
    pub sends: Kept<SendRequest>,
    pub has_failed: bool,
    /// The port that the queue pair's endpoint names.
    pub advertised: Option<Arc<UdpPort>>,
    /// The peer's request for a channel in shared memory, and this end's own.
    pub request: Option<JoinRequest>,
    pub joining: Option<Joining>,
}

impl Inactive {
    /// Hands what has been posted to a link. The peer's request, if there still is one, is refused.
    pub fn take_posted(&mut self) -> (Kept<WorkId>, Kept<SendRequest>) {
        self.request = None;
        (std::mem::take(&mut self.receives), std::mem::take(&mut self.sends))
    }
}

pub(crate) struct QueuePair {
    pub(super) number: u32,
    pub(super) first_psn: u32,
    pub(super) options: QueuePairOptions,
    pub(super) shared_memory: SharedMemory,
    pub(super) queue: Arc<CompletionQueue>,
    pub(super) stats: Arc<TransportStats>,
    /// The queue pair's memory windows, and through them its domain's regions.
    pub(super) keys: Arc<KeyTable>,
    pub(super) shared_receives: Option<Arc<SharedReceiveQueue>>,
    /// This is set while `inactive` is locked.
    pub(super) link: OnceLock<ActiveLink>,
    pub(super) inactive: Mutex<Inactive>,
    /// Where the queue pair has offered shared memory, or `None` if it could not.
    pub(super) offered: OnceLock<Option<Arc<Rendezvous>>>,
    /// Why the link through shared memory has ended. The connection manager's channel reports that,
    /// since there may be no request whose completion could.
    pub(super) loss: OnceLock<Reason>,
    pub(super) cm_channel: OnceLock<Arc<CmChannel>>,
}

impl QueuePair {
    pub(super) fn new(
        keys: &Arc<KeyTable>,
        queue: &Arc<CompletionQueue>,
        options: &QueuePairOptions,
        shared: Option<&SharedReceives>,
    ) -> Result<Arc<Self>> {
        device::check_port(options)?;
        let shared_memory = SharedMemory::resolve(options.shared_memory)?;
        // Both are random, so that a late packet for an earlier queue pair matches no new one, and
        // so that a stranger has to guess them.
        let (number, first_psn) = loop {
            let random = host::random()?;
            let number = random as u32 & MASK_24;
            if (2..MASK_24).contains(&number) && lock(&NUMBERS).insert(number) {
                break (number, (random >> 40) as u32);
            }
        };
        Ok(Arc::new(Self {
            number,
            first_psn,
            options: options.clone(),
            shared_memory,
            queue: queue.clone(),
            stats: Arc::new(TransportStats::new(Some(&DEVICE_STATS))),
            keys: KeyTable::for_queue_pair(keys),
            shared_receives: shared.map(|shared| shared.receives.for_queue_pair()),
            link: OnceLock::new(),
            inactive: Mutex::default(),
            offered: OnceLock::new(),
            loss: OnceLock::new(),
            cm_channel: OnceLock::new(),
        }))
    }

    pub(super) fn read_depth(&self) -> u8 {
        self.options.read_depth.unwrap_or(QueuePairOptions::MAX_READS)
    }

    /// The socket of its port at which the queue pair wants its packets, once it is active.
    pub(super) fn socket_index(&self) -> u8 {
        match self.link.get() {
            Some(ActiveLink::Udp(link)) => link.socket_index(),
            _ => 0,
        }
    }

    /// Returns the link, or else the lock that keeps the queue pair from getting one meanwhile.
    #[inline]
    fn link_or_lock(&self) -> Result<&ActiveLink, MutexGuard<'_, Inactive>> {
        if let Some(link) = self.link.get() {
            return Ok(link);
        }
        let inactive = lock(&self.inactive);
        self.link.get().ok_or(inactive)
    }

    /// Fails a queue pair that has no link. Its oldest send gets `status`, and all else is flushed.
    #[cold]
    pub(super) fn fail_inactive(&self, mut inactive: MutexGuard<'_, Inactive>, mut status: Status) {
        (inactive.has_failed, inactive.request) = (true, None);
        inactive.joining.take().inspect(|joining| joining.channel.close());
        let ring = &self.queue.ring;
        for (request, _) in inactive.sends.drain(..) {
            let status = std::mem::replace(&mut status, Status::FLUSHED);
            ring.push(RawCompletion::of(request.id, status), ring.time());
        }
        for (id, _) in inactive.receives.drain(..) {
            ring.push(RawCompletion::of(id, Status::FLUSHED), ring.time());
        }
        drop(inactive);
        ring.notify();
    }
}

impl api::ConnectedPair for Arc<QueuePair> {
    fn endpoint(&self) -> Result<Endpoint> {
        let (local, mtu) = device::source(&self.options)?;
        let port = self.queue.outgoing_port(local)?;
        let udp_port = Some(port.address().port());
        lock(&self.inactive).advertised = Some(port);
        Ok(Endpoint {
            number: self.number,
            first_psn: self.first_psn,
            gid: local.ip().into(),
            lid: Lid::new(0),
            mtu,
            reads: self.read_depth(),
            udp_port,
            rendezvous: self.offer(),
            link_layer: LinkLayer::Ethernet,
            path: Path::default(),
        })
    }

    fn connect(&self, local: &Endpoint, peer: &Endpoint) -> Result<()> {
        device::check_partition(peer.path.p_key)?;
        let advertised = lock(&self.inactive).advertised.clone();
        let own = advertised.ok_or_else(|| Error::invalid("the queue pair has no endpoint"))?;
        let mut source: SocketAddr = own.address();
        let port = if peer.udp_port.is_some() { own } else { UdpPort::standard(source)? };
        source.set_port(port.address().port());
        let remote = device::peer_of(source, peer.gid.to_ip(), peer.udp_port);
        let traffic_class = peer.path.or_traffic_class(self.options.traffic_class).traffic_class;
        let agreement = Agreement {
            flow: Flow { traffic_class, ..Flow::new(source, remote) },
            remote_number: peer.number,
            remote_first_psn: peer.first_psn,
            is_managed: false,
            mtu: local.mtu_towards(peer),
            peer_read_depth: peer.reads,
            peer: Extensions::default(),
            peer_rendezvous: peer.rendezvous.filter(|_| traffic_class == 0 && host::is_own(remote)),
        };
        self.activate(&port, agreement)
    }

    fn data_path(&self) -> Option<DataPath> {
        self.catch_up();
        self.link.get().map(|link| match link {
            ActiveLink::Udp(_) => DataPath::Udp,
            ActiveLink::SharedMemory(_) => DataPath::SharedMemory,
        })
    }

    fn add_counters(&self, counters: &mut Counters) {
        self.stats.report(counters);
    }

    fn pause_shared_receives(&self, is_paused: bool) -> Result<()> {
        self.shared_receives.iter().for_each(|shared| shared.pause(is_paused));
        if let (false, Some(ActiveLink::SharedMemory(channel))) = (is_paused, self.link.get()) {
            channel.on_unpaused();
        }
        Ok(())
    }
}

impl api::QueuePair for Arc<QueuePair> {
    fn number(&self) -> u32 {
        self.number
    }

    #[inline(never)]
    unsafe fn post_send(
        &self,
        requests: NonNull<[Request]>,
        id: WorkId,
    ) -> Result<Posted, PostError> {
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
        match self.link_or_lock() {
            Ok(ActiveLink::Udp(link)) => {
                Ok(link
                    .post(|engine| engine.rc.post_send(self.number, requests, &mut engine.output)))
            }
            Ok(ActiveLink::SharedMemory(channel)) => Ok(channel.post_send(requests)),
            Err(mut inactive) if inactive.joining.is_some() || inactive.has_failed => {
                self.keep_sends(&mut inactive, requests);
                if inactive.has_failed {
                    self.fail_inactive(inactive, Status::FLUSHED);
                }
                Ok(Posted::Now)
            }
            Err(_) => {
                let error = Error::new(ErrorKind::NotConnected, "the queue pair is not connected");
                Err(PostError { error, partly: false })
            }
        }
    }
}

impl api::ReceiveQueue for Arc<QueuePair> {
    unsafe fn post_receive(&self, request: NonNull<Request>, id: WorkId) -> Result<(), PostError> {
        // SAFETY: the caller's promise is passed on.
        let posted = unsafe { self.post_receives(&[(request, id)]) };
        posted.map_err(|(_, error)| PostError { error, partly: false })
    }

    #[inline(never)]
    unsafe fn post_receives(&self, chain: &[ChainedReceive]) -> Result<(), (usize, Error)> {
        // SAFETY: the caller lends the buffers, and each request is read before it can complete.
        let receives =
            chain.iter().map(|&(request, id)| (id, unsafe { spans_of(request.as_ref()) }));
        match self.link_or_lock() {
            Ok(ActiveLink::Udp(link)) => link.post(|Engine { rc, output, .. }| {
                rc.post_receives(self.number, receives, output);
            }),
            Ok(ActiveLink::SharedMemory(channel)) => channel.post_receives(receives),
            Err(mut inactive) => {
                inactive.receives.extend(receives.map(|(id, spans)| (id, spans.collect())));
                if inactive.has_failed {
                    self.fail_inactive(inactive, Status::FLUSHED);
                }
            }
        }
        Ok(())
    }

    fn fail(&self) -> Result<()> {
        match self.link_or_lock() {
            Ok(ActiveLink::Udp(link)) => link.run(|state, _| {
                let Engine { rc, output, .. } = &mut state.engine;
                rc.fail(self.number, Fault::flush(Reason::Unstated), output);
            }),
            Ok(ActiveLink::SharedMemory(channel)) => channel.fail(),
            Err(inactive) => self.fail_inactive(inactive, Status::FLUSHED),
        }
        Ok(())
    }

    unsafe fn destroy(&mut self) -> Result<()> {
        // Failing first sends the acknowledgement that may have been delayed.
        self.fail()?;
        match self.link.get() {
            Some(ActiveLink::Udp(link)) => {
                link.remove_route(Destination::Connected(self.number));
                link.post(|engine| engine.rc.remove(self.number));
                self.queue.detach(link);
            }
            Some(ActiveLink::SharedMemory(channel)) => {
                channel.close();
                self.rendezvous().inspect(|rendezvous| self.queue.detach(rendezvous));
            }
            None => {}
        }
        self.rendezvous().inspect(|rendezvous| rendezvous.remove_member(self.number));
        lock(&NUMBERS).remove(&self.number);
        Ok(())
    }
}
