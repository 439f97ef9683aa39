//! An embedded queue pair. It joins an engine only when connected, because which UDP port it lives
//! on depends on the peer.

#![allow(unsafe_code)]

use std::collections::BTreeSet;
use std::net::{IpAddr, Ipv4Addr, SocketAddr, SocketAddrV6};
use std::ptr::NonNull;
use std::sync::{Arc, Mutex, OnceLock};

use super::device::path_mtu;
use super::engine::{Fault, Flow, PairSettings, SendWork, Sink};
use super::net::{Adapter, interface_mtu};
use super::{CompletionQueue, KeyTable};
use crate::memory::Span;
use crate::provider::{PostError, Posted, RawCompletion};
use crate::queue::WorkId;
use crate::sync::lock;
use crate::wire::roce::{MASK_24, ROCE_PORT};
use crate::work::Reason;
use crate::{
    Endpoint, Error, ErrorKind, Lid, LinkLayer, Mtu, Path, QueuePairOptions, Request, RequestKind,
    Result, Status, host,
};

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
    keys: Arc<KeyTable>,
    home: OnceLock<Arc<Adapter>>,
    unconnected: Mutex<Unconnected>,
}

/// # Safety
///
/// The request's buffers must be lent as [`crate::provider::QueuePair::post_send`] says.
#[inline]
unsafe fn spans_of(request: &Request) -> impl Iterator<Item = Span> {
    // SAFETY: the engine forgets the spans before it completes the request, or when the queue pair
    // is removed from it, and uses them only under its lock.
    request
        .buffers
        .iter()
        .map(|buffer| unsafe { buffer.span(request.kind == RequestKind::Receive) })
}

impl QueuePair {
    pub fn new(
        keys: &Arc<KeyTable>,
        queue: &Arc<CompletionQueue>,
        options: &QueuePairOptions,
    ) -> Result<Self> {
        if let Some(port @ (0 | 2..)) = options.port {
            return Err(Error::invalid(format!("soft has only port 1, and no port {port}")));
        }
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
            home: OnceLock::new(),
            unconnected: Mutex::default(),
        })
    }

    pub fn number(&self) -> u32 {
        self.number
    }

    pub fn endpoint(&self) -> Result<Endpoint> {
        let ip = self.options.gid.map_or(Ipv4Addr::LOCALHOST.into(), |gid| gid.to_ip());
        let owns = |interface: &if_addrs::Interface| {
            interface.ip() == ip || (interface.is_loopback() && ip.is_loopback())
        };
        let interface = host::interfaces()?.into_iter().find(owns).ok_or_else(|| {
            let message = format!("{ip} is not an address of this host; see `rdmactl devices`");
            Error::new(ErrorKind::AddressUnavailable, message)
        })?;
        let ip_mtu = interface_mtu(&interface.name).map_err(|error| {
            Error::os(format_args!("read the MTU of {}", interface.name), error)
        })?;
        let adapter = self.queue.own_adapter(scoped(ip, 0, interface.index.unwrap_or(0)))?;
        let udp_port = Some(adapter.address().port());
        lock(&self.unconnected).advertised = Some(adapter);
        Ok(Endpoint {
            number: self.number,
            first_psn: self.first_psn,
            gid: ip.into(),
            lid: Lid::new(0),
            mtu: path_mtu(ip_mtu, ip)?,
            reads: QueuePairOptions::MAX_READS,
            udp_port,
            link_layer: LinkLayer::Ethernet,
            path: Path::default(),
        })
    }

    /// `local` is this queue pair's [`endpoint`](Self::endpoint).
    pub fn connect(&self, local: &Endpoint, peer: &Endpoint) -> Result<()> {
        let advertised = lock(&self.unconnected).advertised.clone();
        let own = advertised.ok_or_else(|| Error::invalid("the queue pair has no endpoint"))?;
        let mut source = own.address();
        let adapter = if peer.udp_port.is_some() { own } else { standard_adapter(source)? };
        source.set_port(adapter.address().port());
        let scope = if let SocketAddr::V6(source) = source { source.scope_id() } else { 0 };
        let remote = scoped(peer.gid.to_ip(), peer.udp_port.unwrap_or(ROCE_PORT), scope);
        let agreement = Agreement {
            flow: Flow { local: source, remote },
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
            flow,
            remote_number,
            send_psn,
            receive_psn,
            mtu: mtu.bytes(),
            reads_issued: peer_reads.min(QueuePairOptions::MAX_READS),
            patience: self.options.patience(),
            send_depth: self.options.send_depth,
            receive_depth: self.options.receive_depth,
            max_segments: self.options.max_segments,
            keys: self.keys.clone(),
        };
        adapter.with(|station, _| {
            let transport = &mut station.engine.transport;
            transport.add(self.number, settings, self.queue.entries.clone());
            for (id, spans) in std::mem::take(&mut unconnected.receives) {
                transport.post_receive(self.number, id, spans);
            }
            let _ = self.home.set(adapter.clone());
        });
        Ok(())
    }

    /// # Safety
    ///
    /// See [`crate::provider::QueuePair::post_send`].
    #[inline]
    pub unsafe fn post_send(
        &self,
        requests: NonNull<[Request]>,
        id: WorkId,
    ) -> Result<Posted, PostError> {
        let Some(home) = self.home.get() else {
            let error = Error::new(ErrorKind::NotConnected, "the queue pair is not connected");
            return Err(PostError { error, partly: false });
        };
        let works = (0..requests.len()).map(|index| {
            // SAFETY: the requests are valid until the last completes, which is after it is read.
            let request = unsafe { requests.cast::<Request>().add(index).as_ref() };
            let followers = requests.len() - 1 - index;
            let Request { kind, remote_address, remote_key, immediate, .. } = *request;
            let (id, signalled) = (id.followed_by(followers), followers == 0);
            // SAFETY: the caller lends the buffers.
            (SendWork { id, signalled, kind, remote_address, remote_key, immediate }, unsafe {
                spans_of(request)
            })
        });
        Ok(home.with(|station, _| station.engine.transport.post_send(self.number, works)))
    }

    /// # Safety
    ///
    /// See [`crate::provider::QueuePair::post_send`].
    #[inline]
    pub unsafe fn post_receive(
        &self,
        request: NonNull<Request>,
        id: WorkId,
    ) -> Result<(), PostError> {
        // SAFETY: the caller lends the buffers, and the request is read before it can complete.
        let spans = unsafe { spans_of(request.as_ref()) };
        match self.home_or_lock() {
            Ok(home) => home
                .with(|station, _| station.engine.transport.post_receive(self.number, id, spans)),
            Err(unconnected) if unconnected.has_failed => self.flush(id),
            Err(mut unconnected) => unconnected.receives.push((id, spans.collect())),
        }
        Ok(())
    }

    pub fn fail(&self) -> Result<()> {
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

    pub fn destroy(&mut self) {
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

/// A link-local address means nothing without its interface.
fn scoped(ip: IpAddr, port: u16, interface: u32) -> SocketAddr {
    match ip {
        IpAddr::V6(ip) if ip.is_unicast_link_local() => {
            SocketAddrV6::new(ip, port, 0, interface).into()
        }
        _ => SocketAddr::new(ip, port),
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
        Error::with_source(ErrorKind::AddressInUse, message, error)
    })
}
