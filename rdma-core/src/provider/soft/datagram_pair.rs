//! An embedded unreliable datagram queue pair.

#![allow(unsafe_code)]

use std::net::SocketAddr;
use std::ptr::NonNull;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Instant;

use super::completion_queue::CompletionQueue;
use super::device;
use super::posting::{each_of, spans_of};
use super::udp::{UdpLink, UdpPort};
use crate::address::DatagramAddress;
use crate::error::{Error, ErrorKind, Result};
use crate::host;
use crate::options::DatagramOptions;
use crate::provider::api::{self, PostError};
use crate::transport::{DatagramRequest, DatagramSettings, Engine};
use crate::wire::roce::{Destination, MASK_24, ROCE_PORT};
use crate::work::{Posted, RawAddressHandle, RawCompletion, Request, Status, WorkId};

struct AddressHandle {
    remote: SocketAddr,
    traffic_class: u8,
}

pub(crate) struct DatagramPair {
    number: u32,
    local: SocketAddr,
    traffic_class: Option<u8>,
    link: Arc<UdpLink>,
    queue: Arc<CompletionQueue>,
    /// The queue pair has left the engine, where its number may be another's by now. This is
    /// changed and read only under the engine's lock.
    has_failed: AtomicBool,
}

impl DatagramPair {
    pub(super) fn new(queue: &Arc<CompletionQueue>, options: &DatagramOptions) -> Result<Self> {
        let (mut local, mtu) = device::source(&options.pair)?;
        local.set_port(options.udp_port.unwrap_or(0));
        let port = match local.port() {
            ROCE_PORT => UdpPort::standard(local)?,
            0 if options.number.is_none() => queue.outgoing_port(local)?,
            _ => UdpPort::at(local)
                .map_err(|error| Error::os(format_args!("open UDP port {local}"), error))?,
        };
        local.set_port(port.address().port());
        let first = options.number.unwrap_or(host::random()? as u32 % (MASK_24 / 2) + 2);
        let mut candidates = first..if options.number.is_some() { first + 1 } else { MASK_24 };
        let link = queue.attach_port(&port, false)?;
        let Some(number) = candidates.find(|&n| link.add_route(Destination::Datagram(n))) else {
            queue.detach(&link);
            let message =
                format!("{local} already has a queue pair {first}; choose another number");
            return Err(Error::new(ErrorKind::AddressInUse, message));
        };
        link.post(|engine| {
            engine.output.completions.reserve(options.pair.room());
            engine.ud.add(DatagramSettings {
                number,
                local,
                q_key: options.q_key,
                mtu: mtu.bytes(),
                send_depth: options.pair.send_depth,
                receive_depth: options.pair.receive_depth,
                max_segments: options.pair.max_segments,
            });
        });
        let (traffic_class, queue) = (options.pair.traffic_class, queue.clone());
        Ok(Self { number, local, traffic_class, link, queue, has_failed: false.into() })
    }

    /// Runs `post`, or flushes the request `id` if the queue pair has failed.
    #[inline]
    fn post(&self, id: WorkId, post: impl FnOnce(&mut Engine)) {
        self.link.post(|engine| match self.has_failed.load(Ordering::Relaxed) {
            false => post(engine),
            true => engine.output.completions.push(RawCompletion::of(id, Status::FLUSHED)),
        });
    }
}

impl api::DatagramPair for DatagramPair {
    fn udp_port(&self) -> Option<u16> {
        Some(self.local.port())
    }

    fn create_address_handle(&self, address: &DatagramAddress) -> Result<RawAddressHandle> {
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
        Ok(Box::new(AddressHandle {
            remote: device::peer_of(self.local, to, address.udp_port),
            traffic_class: address.path.or_traffic_class(self.traffic_class).traffic_class,
        }))
    }
}

impl api::QueuePair for DatagramPair {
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
            let handle = request.destination.as_ref().expect("a datagram was checked to have one");
            let (&AddressHandle { remote, traffic_class }, to) = (handle.raw(), handle.address());
            let request = DatagramRequest {
                id,
                signalled,
                remote,
                traffic_class,
                remote_number: to.number,
                q_key: to.q_key,
                immediate: request.immediate,
            };
            (request, spans)
        });
        self.post(id, |engine| engine.ud.post_send(self.number, requests));
        self.link.transmit(Instant::now());
        Ok(Posted::Now)
    }
}

impl api::ReceiveQueue for DatagramPair {
    #[inline(never)]
    unsafe fn post_receive(&self, request: NonNull<Request>, id: WorkId) -> Result<(), PostError> {
        // SAFETY: the caller lends the buffers, and the request is read before it can complete.
        let spans = unsafe { spans_of(request.as_ref()) };
        self.post(id, |engine| engine.ud.post_receive(self.number, id, spans));
        Ok(())
    }

    fn fail(&self) -> Result<()> {
        // A datagram completes once it is in a batch, so this waits for such a batch to leave.
        let had_failed = self.link.run(|state, _| {
            let had_failed = self.has_failed.swap(true, Ordering::Relaxed);
            if !had_failed {
                state.engine.ud.remove(self.number, &mut state.engine.output);
            }
            had_failed
        });
        if !had_failed {
            self.link.remove_route(Destination::Datagram(self.number));
        }
        Ok(())
    }

    unsafe fn destroy(&mut self) -> Result<()> {
        self.fail()?;
        self.queue.detach(&self.link);
        Ok(())
    }
}
