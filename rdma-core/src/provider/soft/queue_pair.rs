//! An embedded queue pair. It joins an engine only when connected, because which UDP port it lives
//! on depends on the peer.

#![allow(unsafe_code)]

use std::collections::BTreeSet;
use std::net::SocketAddr;
use std::ptr::NonNull;
use std::sync::{Arc, Mutex, OnceLock};

use super::posting::{each_of, spans_of};
use super::udp::Adapter;
use super::{CompletionQueue, KeyTable, SharedReceiveQueue, device};
use crate::address::{Endpoint, Lid, LinkLayer, Mtu, Path};
use crate::buffer::Span;
use crate::error::{Error, ErrorKind, Result};
use crate::host;
use crate::options::QueuePairOptions;
use crate::provider::api::PostError;
use crate::sync::lock;
use crate::transport::{
    Fault, Flow, PairSettings, Retries, SendWork, Setbacks, SharedReceives, Sink,
};
use crate::wire::roce::{MASK_24, ROCE_PORT};
use crate::work::{Posted, RawCompletion, Reason, Request, Status, WorkId};

/// The numbers in use in this process.
static NUMBERS: Mutex<BTreeSet<u32>> = Mutex::new(BTreeSet::new());

/// What the two ends have agreed on.
pub(super) struct Agreement {
    pub flow: Flow,
    pub remote_number: u32,
    pub send_psn: u32,
    pub receive_psn: u32,
    pub mtu: Mtu,
    /// How many READs the peer serves at once.
    pub peer_reads: u8,
}

/// What the queue pair holds until it has an engine.
#[derive(Default)]
struct Unconnected {
    receives: Vec<(WorkId, Vec<Span>)>,
    has_failed: bool,
    /// The port that its endpoint names.
    advertised: Option<Arc<Adapter>>,
}

pub(crate) struct QueuePair {
    number: u32,
    pub(super) first_psn: u32,
    pub(super) options: QueuePairOptions,
    pub(super) queue: Arc<CompletionQueue>,
    pub setbacks: Arc<Setbacks>,
    keys: Arc<KeyTable>,
    shared_receives: Option<Arc<SharedReceives>>,
    home: OnceLock<Arc<Adapter>>,
    unconnected: Mutex<Unconnected>,
}

impl QueuePair {
    pub(super) fn new(
        keys: &Arc<KeyTable>,
        queue: &Arc<CompletionQueue>,
        options: &QueuePairOptions,
        shared: Option<&SharedReceiveQueue>,
    ) -> Result<Self> {
        device::check_port(options)?;
        // Random, so that packets for an earlier queue pair miss, and strangers must guess.
        let (number, first_psn) = loop {
            let random = host::random()?;
            let number = random as u32 & MASK_24;
            if (2..MASK_24).contains(&number) && lock(&NUMBERS).insert(number) {
                break (number, (random >> 40) as u32);
            }
        };
        let (options, queue, keys) = (options.clone(), queue.clone(), keys.clone());
        Ok(Self {
            number,
            first_psn,
            options,
            queue,
            keys,
            shared_receives: shared.map(|shared| shared.receives.clone()),
            setbacks: Arc::new(Setbacks::new(Some(&device::SETBACKS))),
            home: OnceLock::new(),
            unconnected: Mutex::default(),
        })
    }

    pub(super) fn number(&self) -> u32 {
        self.number
    }

    pub(super) fn read_depth(&self) -> u8 {
        self.options.read_depth.unwrap_or(QueuePairOptions::MAX_READS)
    }

    pub(super) fn endpoint(&self) -> Result<Endpoint> {
        let (local, mtu) = device::source(&self.options)?;
        let adapter = self.queue.own_adapter(local)?;
        let udp_port = Some(adapter.address().port());
        lock(&self.unconnected).advertised = Some(adapter);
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

    /// `local` is this queue pair's [`endpoint`](Self::endpoint).
    pub(super) fn connect(&self, local: &Endpoint, peer: &Endpoint) -> Result<()> {
        device::check_partition(peer.path.p_key)?;
        let advertised = lock(&self.unconnected).advertised.clone();
        let own = advertised.ok_or_else(|| Error::invalid("the queue pair has no endpoint"))?;
        let mut source = own.address();
        let adapter = if peer.udp_port.is_some() { own } else { standard_adapter(source)? };
        source.set_port(adapter.address().port());
        let remote = device::peer_of(source, peer.gid.to_ip(), peer.udp_port);
        let traffic_class = peer.path.or_traffic_class(self.options.traffic_class).traffic_class;
        let agreement = Agreement {
            flow: Flow { local: source, remote, traffic_class },
            remote_number: peer.number,
            send_psn: local.first_psn,
            receive_psn: peer.first_psn,
            mtu: local.mtu_towards(peer),
            peer_reads: peer.reads,
        };
        self.join(&adapter, agreement)
    }

    pub(super) fn join(&self, adapter: &Arc<Adapter>, agreement: Agreement) -> Result<()> {
        let mut unconnected = lock(&self.unconnected);
        if unconnected.has_failed || self.home.get().is_some() {
            return Err(Error::new(
                ErrorKind::QueuePairFailed,
                "the queue pair cannot connect any more",
            ));
        }
        self.queue.attach(adapter)?;
        let Agreement { flow, remote_number, send_psn, receive_psn, mtu, peer_reads } = agreement;
        let settings = PairSettings {
            number: self.number,
            flow,
            remote_number,
            send_psn,
            receive_psn,
            mtu: mtu.bytes(),
            reads_issued: peer_reads.min(self.read_depth()),
            patience: self.options.patience(),
            retries: Retries::of(&self.options),
            send_depth: self.options.send_depth,
            receive_depth: self.options.receive_depth,
            max_segments: self.options.max_segments,
            keys: self.keys.clone(),
            setbacks: self.setbacks.clone(),
            shared_receives: self.shared_receives.clone(),
        };
        adapter.with(|station, _| {
            let transport = &mut station.engine.transport;
            transport.add(settings, self.queue.entries.clone());
            for (id, spans) in std::mem::take(&mut unconnected.receives) {
                transport.post_receive(self.number, id, spans);
            }
            let _ = self.home.set(adapter.clone());
        });
        Ok(())
    }

    /// # Safety
    ///
    /// See [`crate::provider::api::QueuePair::post_send`].
    #[inline(never)]
    pub(super) unsafe fn post_send(
        &self,
        requests: NonNull<[Request]>,
        id: WorkId,
    ) -> Result<Posted, PostError> {
        let Some(home) = self.home.get() else {
            let error = Error::new(ErrorKind::NotConnected, "the queue pair is not connected");
            return Err(PostError { error, partly: false });
        };
        // SAFETY: the caller lends the requests, and the last completes after it has been read.
        let works = unsafe { each_of(requests, id) }.map(|(request, id, signalled, spans)| {
            let Request { kind, remote_address, remote_key, immediate, operands, .. } = *request;
            let fenced = request.is_fenced();
            (
                SendWork {
                    id,
                    signalled,
                    fenced,
                    kind,
                    remote_address,
                    remote_key,
                    immediate,
                    operands,
                },
                spans,
            )
        });
        Ok(home.post(|transport| transport.post_send(self.number, works)))
    }

    /// # Safety
    ///
    /// See [`crate::provider::api::QueuePair::post_send`].
    #[inline(never)]
    pub(super) unsafe fn post_receive(
        &self,
        request: NonNull<Request>,
        id: WorkId,
    ) -> Result<(), PostError> {
        // SAFETY: the caller lends the buffers, and the request is read before it can complete.
        let spans = unsafe { spans_of(request.as_ref()) };
        match self.home_or_lock() {
            Ok(home) => home.post(|transport| transport.post_receive(self.number, id, spans)),
            Err(unconnected) if unconnected.has_failed => self.flush(id),
            Err(mut unconnected) => unconnected.receives.push((id, spans.collect())),
        }
        Ok(())
    }

    pub(super) fn fail(&self) -> Result<()> {
        match self.home_or_lock() {
            Ok(home) => home.with(|station, _| {
                station.engine.transport.fail(self.number, Fault::flush(Reason::Unstated));
            }),
            Err(mut unconnected) => {
                unconnected.has_failed = true;
                unconnected.receives.drain(..).for_each(|(id, _)| self.flush(id));
            }
        }
        Ok(())
    }

    pub(super) fn destroy(&mut self) {
        // Failing sends the acknowledgement that may be owed.
        let _ = self.fail();
        if let Some(home) = self.home.take() {
            home.with(|station, _| station.engine.transport.remove(self.number));
            self.queue.detach(&home);
        }
        lock(&NUMBERS).remove(&self.number);
    }

    #[inline]
    fn home_or_lock(&self) -> Result<&Adapter, std::sync::MutexGuard<'_, Unconnected>> {
        if let Some(home) = self.home.get() {
            return Ok(home);
        }
        let unconnected = lock(&self.unconnected);
        self.home.get().map(Arc::as_ref).ok_or(unconnected)
    }

    fn flush(&self, id: WorkId) {
        self.queue.entries.complete(RawCompletion::of(id, Status::FLUSHED));
    }
}

pub(super) fn standard_adapter(local: SocketAddr) -> Result<Arc<Adapter>> {
    Adapter::standard(local).map_err(|error| {
        let ip = local.ip();
        if error.kind() != std::io::ErrorKind::AddrInUse {
            return Error::os(format_args!("open UDP port {ROCE_PORT} on {ip}"), error);
        }
        let message = format!(
            "standard RoCE peers send only to UDP port {ROCE_PORT}, which on {ip} belongs to another \
             process or to Soft-RoCE; give this process an address of its own"
        );
        Error::with_os_error(ErrorKind::AddressInUse, message, error)
    })
}
