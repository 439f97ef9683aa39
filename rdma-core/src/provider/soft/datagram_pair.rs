//! An embedded datagram queue pair.

#![allow(unsafe_code)]

use std::net::SocketAddr;
use std::ptr::NonNull;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use super::completion_queue::Entries;
use super::posting::{each_of, spans_of};
use super::queue_pair::standard_adapter;
use super::udp::Adapter;
use super::{CompletionQueue, device};
use crate::address::DatagramAddress;
use crate::error::{Error, ErrorKind, Result};
use crate::host;
use crate::options::DatagramOptions;
use crate::provider::api::PostError;
use crate::transport::{DatagramSettings, DatagramWork, Datagrams, Sink};
use crate::wire::roce::{MASK_24, ROCE_PORT};
use crate::work::{Posted, RawCompletion, Request, Status, WorkId};

pub(crate) struct DatagramPair {
    number: u32,
    local: SocketAddr,
    traffic_class: Option<u8>,
    home: Arc<Adapter>,
    queue: Arc<CompletionQueue>,
    /// It has left the engine, where its number may be another's by now. Changed and read under
    /// the engine's lock.
    has_failed: AtomicBool,
}

impl DatagramPair {
    pub(super) fn new(queue: &Arc<CompletionQueue>, options: &DatagramOptions) -> Result<Self> {
        let (mut local, mtu) = device::source(&options.pair)?;
        local.set_port(options.udp_port.unwrap_or(0));
        let home = match local.port() {
            ROCE_PORT => standard_adapter(local)?,
            0 if options.number.is_none() => queue.own_adapter(local)?,
            _ => Adapter::at(local)
                .map_err(|error| Error::os(format_args!("open UDP port {local}"), error))?,
        };
        local.set_port(home.address().port());
        let first = options.number.unwrap_or(host::random()? as u32 % (MASK_24 / 2) + 2);
        let mut candidates = first..if options.number.is_some() { first + 1 } else { MASK_24 };
        queue.attach(&home)?;
        let number = home.with(|station, _| {
            let datagrams = &mut station.engine.datagrams;
            let number = candidates.find(|&number| !datagrams.has(number))?;
            let settings = DatagramSettings {
                number,
                local,
                q_key: options.q_key,
                mtu: mtu.bytes(),
                send_depth: options.pair.send_depth,
                receive_depth: options.pair.receive_depth,
                max_segments: options.pair.max_segments,
            };
            datagrams.add(settings, queue.entries.clone());
            Some(number)
        });
        let Some(number) = number else {
            queue.detach(&home);
            let message =
                format!("{local} already has a queue pair {first}; choose another number");
            return Err(Error::new(ErrorKind::AddressInUse, message));
        };
        let traffic_class = options.pair.traffic_class;
        Ok(Self {
            number,
            local,
            traffic_class,
            home,
            queue: queue.clone(),
            has_failed: false.into(),
        })
    }

    pub(super) fn number(&self) -> u32 {
        self.number
    }

    pub(super) fn udp_port(&self) -> u16 {
        self.local.port()
    }

    pub(super) fn address_handle(&self, address: &DatagramAddress) -> Result<(SocketAddr, u8)> {
        device::check_partition(address.path.p_key)?;
        let (from, to) = (self.local.ip(), address.gid.to_ip());
        if to.is_unspecified() || to.is_multicast() || address.udp_port == Some(0) {
            return Err(Error::invalid(format!("{address} is not the address of one host's port")));
        }
        if from.is_ipv4() != to.is_ipv4() || (from.is_loopback() && !to.is_loopback()) {
            let message = format!(
                "a queue pair on {from} cannot reach {to}; make it with the `gid` of an address that can"
            );
            return Err(Error::new(ErrorKind::Unreachable, message));
        }
        let traffic_class = address.path.or_traffic_class(self.traffic_class).traffic_class;
        Ok((device::peer_of(self.local, to, address.udp_port), traffic_class))
    }

    /// # Safety
    ///
    /// See [`crate::provider::api::QueuePair::post_send`].
    #[inline(never)]
    pub(super) unsafe fn post_send(&self, requests: NonNull<[Request]>, id: WorkId) -> Posted {
        // SAFETY: the caller lends the requests, and the last completes after it has been read.
        let works = unsafe { each_of(requests, id) }.map(|(request, id, signalled, spans)| {
            let handle = request.destination.as_ref().expect("a datagram was checked to have one");
            let (&(remote, traffic_class), to) =
                (handle.raw::<(SocketAddr, u8)>(), handle.address());
            let (remote_number, q_key, immediate) = (to.number, to.q_key, request.immediate);
            (
                DatagramWork {
                    id,
                    signalled,
                    remote,
                    traffic_class,
                    remote_number,
                    q_key,
                    immediate,
                },
                spans,
            )
        });
        self.post(id, |datagrams| datagrams.post_send(self.number, works));
        Posted::Now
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
        self.post(id, |datagrams| datagrams.post_receive(self.number, id, spans));
        Ok(())
    }

    #[inline]
    fn post(&self, id: WorkId, post: impl FnOnce(&mut Datagrams<Arc<Entries>>)) {
        self.home.with(|station, _| match self.has_failed.load(Ordering::Relaxed) {
            false => post(&mut station.engine.datagrams),
            true => self.queue.entries.complete(RawCompletion::of(id, Status::FLUSHED)),
        });
    }

    pub(super) fn fail(&self) -> Result<()> {
        self.home.with(|station, _| {
            if !self.has_failed.swap(true, Ordering::Relaxed) {
                station.engine.datagrams.remove(self.number);
            }
        });
        Ok(())
    }

    pub(super) fn destroy(&mut self) {
        let _ = self.fail();
        self.queue.detach(&self.home);
    }
}
