//! An embedded raw packet queue pair, which also serves as one queue of an RSS group.

#![allow(unsafe_code)]

use std::io;
use std::ptr::NonNull;
use std::sync::Arc;

use super::completion_queue::CompletionQueue;
use super::device;
use super::packet::{PacketLink, PacketSocket};
use super::posting::{each_of, spans_of};
use crate::error::{Error, ErrorKind, Result};
use crate::host;
use crate::options::FrameOptions;
use crate::provider::api::{self, PostError};
use crate::work::{Posted, Request, WorkId};

pub(crate) struct RawPacketPair {
    link: Arc<PacketLink>,
    queue: Arc<CompletionQueue>,
}

impl RawPacketPair {
    pub(super) fn new(queue: &Arc<CompletionQueue>, options: &FrameOptions) -> Result<Self> {
        let pair = Self::without_traffic(queue, options)?;
        pair.accept(options).inspect_err(|_| queue.detach(&pair.link))?;
        Ok(pair)
    }

    /// A queue that gets no frames until it [joins a group](Self::form_rss_group).
    pub(super) fn without_traffic(
        queue: &Arc<CompletionQueue>,
        options: &FrameOptions,
    ) -> Result<Self> {
        device::check_port(&options.pair)?;
        let interface = interface_of(options)?;
        let socket = PacketSocket::bind(host::interface_index(interface)?)
            .map_err(|error| socket_error(interface, error))?;
        let link = Arc::new(PacketLink::new(socket, &queue.ring, options));
        queue.attach(&link)?;
        Ok(Self { link, queue: queue.clone() })
    }

    /// All of the sockets join before any takes a frame. Otherwise each would get its own copy.
    pub(super) fn form_rss_group(queues: &[&Self], options: &FrameOptions) -> Result<()> {
        let interface = interface_of(options)?;
        let join = |group, queue: &&Self| queue.link.socket.join_fanout(group).map(Some);
        queues.iter().try_fold(None, join).map_err(|error| socket_error(interface, error))?;
        queues.iter().try_for_each(|queue| queue.accept(options))
    }

    fn accept(&self, options: &FrameOptions) -> Result<()> {
        let destinations = (!options.everything).then_some(&options.destinations[..]);
        let interface = interface_of(options)?;
        self.link.socket.accept(destinations).map_err(|error| socket_error(interface, error))
    }
}

impl api::QueuePair for RawPacketPair {
    fn number(&self) -> u32 {
        0
    }

    unsafe fn post_send(
        &self,
        requests: NonNull<[Request]>,
        id: WorkId,
    ) -> Result<Posted, PostError> {
        // SAFETY: the caller lends the requests, and each is copied before the last completes.
        let requests = unsafe { each_of(requests, id) };
        self.link.send(requests.map(|(_, id, signalled, spans)| (id, signalled, spans)));
        Ok(Posted::Now)
    }
}

impl api::ReceiveQueue for RawPacketPair {
    unsafe fn post_receive(&self, request: NonNull<Request>, id: WorkId) -> Result<(), PostError> {
        // SAFETY: the caller lends the buffers, and the request is read before it can complete.
        self.link.post_receive(id, unsafe { spans_of(request.as_ref()) });
        Ok(())
    }

    fn fail(&self) -> Result<()> {
        self.link.fail();
        Ok(())
    }

    unsafe fn destroy(&mut self) -> Result<()> {
        self.link.fail();
        self.queue.detach(&self.link);
        Ok(())
    }
}

fn interface_of(options: &FrameOptions) -> Result<&str> {
    let missing = "the embedded provider takes frames from a network interface; name one";
    options.interface.as_deref().ok_or_else(|| Error::invalid(missing))
}

fn socket_error(interface: &str, error: io::Error) -> Error {
    let (kind, remedy) = match error.raw_os_error() {
        Some(libc::EPERM) => (
            ErrorKind::PermissionDenied,
            "that needs CAP_NET_RAW, so run as root or grant it with `setcap`",
        ),
        Some(libc::ENETDOWN) => (ErrorKind::NoDevice, "bring it up with `ip link set`"),
        _ => return Error::os(format_args!("take frames from {interface:?}"), error),
    };
    let message = format!("cannot take frames from {interface:?}: {error}; {remedy}");
    Error::with_os_error(kind, message, error)
}
