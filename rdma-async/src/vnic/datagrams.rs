//! The carrier that sends each packet as one unreliable datagram.

use std::net::SocketAddr;
use std::sync::Arc;

use arc_swap::ArcSwap;
use crossbeam_queue::ArrayQueue;
use rdma_core::{
    AddressHandle, Buffer, BufferPool, Capabilities, CompletionQueueOptions, DatagramAddress,
    DatagramOptions, Device, Error, ErrorKind, Failure, Gid, Mtu, ProtectionDomain,
    QueuePairOptions, Request, Result, Wait, Work,
};

use super::dispatch::FRAME_QUEUE_LEN;
use super::peers::Routes;
use super::{Carrier, ExtendedLid, Metadata, Peers, Switchboard};
use crate::log;
use crate::queue::{CompletionQueue, DatagramPair};
use crate::task::run_blocking;

const BATCH_LEN: usize = 64;
const SEND_DEPTH: usize = 2 * BATCH_LEN;
/// The embedded provider reads up to about this many datagrams from its socket at once, and drops
/// any for which no receive is posted.
const RECEIVE_DEPTH: usize = 1024;
/// The carrier's queue pair number, on devices that let us choose it. Peers then need only an IP
/// address. The value is the L4 type that 16B packets give to Ethernet.
const WELL_KNOWN_NUMBER: u32 = 0x78;

/// How to open a [`DatagramCarrier`].
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct CarrierOptions {
    pair: QueuePairOptions,
    udp_port: Option<u16>,
    mtu: Option<Mtu>,
}

impl CarrierOptions {
    /// The default options. On the embedded provider, they mean a free UDP port on loopback.
    pub fn new() -> Self {
        Self::default()
    }

    /// The device's port. By default the first active one.
    pub fn port(self, port: u8) -> Self {
        Self { pair: self.pair.port(port), ..self }
    }

    /// The local GID; see [`QueuePairOptions::gid`].
    pub fn gid(self, gid: Gid) -> Self {
        Self { pair: self.pair.gid(gid), ..self }
    }

    /// The UDP port. Peers can then find an embedded carrier from its IP address and this port
    /// alone, with [`DatagramCarrier::address_at`]. An adapter can use, and reach, only port 4791.
    pub fn udp_port(self, port: u16) -> Self {
        Self { udp_port: Some(port), ..self }
    }

    /// An upper limit for the path MTU. Set it if some link on the way carries less than the local
    /// port and its routes suggest.
    pub fn mtu(self, mtu: Mtu) -> Self {
        Self { mtu: Some(mtu), ..self }
    }
}

/// A [`Carrier`] that sends each packet as one unreliable datagram, on either provider. Its peers
/// must be `DatagramCarrier`s too. All virtual lanes share one queue pair. The [module's
/// documentation](super) has an example.
///
/// It registers 1,152 buffers of the port's MTU, and up to 32,768 more while received frames are
/// held. At most 128 outgoing frames can exist at once.
#[derive(Debug)]
pub struct DatagramCarrier {
    pair: DatagramPair,
    mtu: Mtu,
    routes: ArcSwap<Routes>,
    outgoing: BufferPool,
    incoming: BufferPool,
    /// Empty vectors for reuse, so that sending does not allocate.
    batches: ArrayQueue<Vec<Request>>,
}

impl DatagramCarrier {
    /// Opens a carrier. Its MTU is the smallest of the one in `options`, the port's, and those of
    /// the paths to `peers`.
    ///
    /// # Errors
    ///
    /// Fails with [`Unsupported`](ErrorKind::Unsupported) if the device lacks
    /// [`Capabilities::VNIC`], and with [`AddressInUse`](ErrorKind::AddressInUse) if the UDP port
    /// is taken. It also has the errors of [`set_peers`](Self::set_peers), and of creating a
    /// [`DatagramPair`] and registering its buffers.
    ///
    /// # Panics
    ///
    /// Panics outside a tokio runtime that has I/O enabled.
    ///
    /// # Cancel safety
    ///
    /// Cancelling closes whatever had been opened.
    pub async fn open(device: &Device, options: &CarrierOptions, peers: &Peers) -> Result<Self> {
        peers.check()?;
        if !device.capabilities().contains(Capabilities::VNIC) {
            let message = format!("{} has no datagram queue pairs to carry a VNIC", device.name());
            return Err(Error::new(ErrorKind::Unsupported, message));
        }
        let sizes = options.pair.clone().send_depth(SEND_DEPTH).receive_depth(RECEIVE_DEPTH);
        // Sleep rather than spin, because the network stack that produces the frames needs the CPU.
        let queue = CompletionQueueOptions::new().capacity(sizes.room()).wait(Wait::Sleep);
        let queue = CompletionQueue::new(device, &queue)?;
        let mut settings = DatagramOptions::new().queue_pair(sizes);
        if let Some(port) = options.udp_port {
            settings = settings.udp_port(port);
            if device.capabilities().contains(Capabilities::CHOSEN_NUMBERS) {
                settings = settings.number(WELL_KNOWN_NUMBER);
            }
        }
        let pair = DatagramPair::with_queue(&ProtectionDomain::new(device)?, &queue, &settings)?;
        let paths = peers.addresses().map(|address| pair.mtu_towards(address));
        let mtu = paths.chain(options.mtu).fold(pair.mtu(), Mtu::min);

        let (domain, len) = (pair.domain(), pair.mtu().bytes());
        let most = RECEIVE_DEPTH + Switchboard::MAX_PORTS * FRAME_QUEUE_LEN;
        let incoming = BufferPool::growing(domain, len, RECEIVE_DEPTH, most)?;
        for _ in 0..RECEIVE_DEPTH {
            pair.post_recv(incoming.try_take()?)?;
        }
        let outgoing = BufferPool::new(domain, len, SEND_DEPTH)?;
        let (routes, batches) = (ArcSwap::default(), ArrayQueue::new(Switchboard::MAX_PORTS));
        let this = Self { pair, mtu, routes, outgoing, incoming, batches };
        this.set_peers(peers).await.map(|()| this)
    }

    /// The address of an embedded carrier that was given this GID and UDP port.
    pub fn address_at(socket: SocketAddr) -> DatagramAddress {
        DatagramAddress::roce(socket.ip().into(), WELL_KNOWN_NUMBER).with_udp_port(socket.port())
    }

    /// The address that peers must send to. On an adapter it has a queue pair number that the
    /// adapter chose, so peers cannot guess it and must be told.
    pub fn address(&self) -> DatagramAddress {
        self.pair.address()
    }

    /// Replaces the table of peers.
    ///
    /// # Errors
    ///
    /// Fails with [`InvalidInput`](ErrorKind::InvalidInput) if the table breaks the rules of
    /// [`Peers`], with [`MessageTooLarge`](ErrorKind::MessageTooLarge) if a peer's path MTU is
    /// below the carrier's, or if a peer's address cannot be resolved. The old table then stays in
    /// use.
    ///
    /// # Cancel safety
    ///
    /// If cancelled, the old table stays in use.
    pub async fn set_peers(&self, peers: &Peers) -> Result<()> {
        peers.check()?;
        let (pair, peers, mtu) = (self.pair.clone(), peers.clone(), self.mtu);
        // Making a handle can block, because an adapter's driver resolves the neighbour first.
        let routes = run_blocking(move || {
            Routes::new(&peers, pair.address(), |address| match pair.mtu_towards(address) {
                path if path < mtu => {
                    let message = format!("its path MTU is {path}; open the carrier with that MTU");
                    Err(Error::new(ErrorKind::MessageTooLarge, message))
                }
                _ => pair.address_handle(address),
            })
        });
        self.routes.store(Arc::new(routes.await?));
        Ok(())
    }

    /// Sends and empties `batch`, and returns how many of its packets could not be sent.
    async fn flush(&self, batch: &mut Vec<Request>) -> Result<usize> {
        let count = batch.len();
        if count == 0 {
            return Ok(0);
        }
        match self.pair.execute(std::mem::take(batch)).await {
            Ok(completion) => {
                *batch = completion.into_work().into_requests();
                batch.clear();
                Ok(0)
            }
            Err(failure) => self
                .check_still_running(&failure)
                .map(|()| count.saturating_sub(failure.completed())),
        }
    }

    /// Sends the same buffer to each member in turn. Returns whether every send succeeded.
    async fn send_to_each(&self, mut packet: Buffer, members: &[AddressHandle]) -> Result<bool> {
        let mut all_sent = true;
        for member in members {
            let returned = match self.pair.execute(Request::send(packet).to(member)).await {
                Ok(completion) => completion.into_buffer(),
                Err(failure) => {
                    self.check_still_running(&failure)?;
                    all_sent = false;
                    failure.into_inner().and_then(Work::into_buffer)
                }
            };
            let Some(returned) = returned else { return Ok(false) };
            packet = returned;
        }
        Ok(all_sent)
    }

    /// Logs a failed operation, which only loses a packet. It is an error only if the queue pair
    /// has failed too.
    fn check_still_running<T>(&self, failure: &Failure<T>) -> Result<()> {
        log::debug!(error = %failure.error(), "a packet was lost");
        self.pair.error().map_or(Ok(()), Err)
    }
}

impl Carrier for DatagramCarrier {
    fn max_packet_len(&self) -> usize {
        self.mtu.bytes()
    }

    #[inline]
    fn reaches(&self, dlid: ExtendedLid) -> bool {
        self.routes.load().to(dlid).is_some()
    }

    fn buffer(&self) -> impl Future<Output = Result<Buffer>> + Send {
        self.outgoing.take()
    }

    async fn send(
        &self,
        packets: impl Iterator<Item = (Buffer, Metadata)> + Send,
    ) -> Result<usize> {
        let routes = self.routes.load_full();
        let mut batch = self.batches.pop().unwrap_or_else(|| Vec::with_capacity(BATCH_LEN));
        let mut lost = 0;
        for (packet, metadata) in packets {
            match routes.to(metadata.dlid()) {
                Some([only]) => batch.push(Request::send(packet).to(only)),
                Some(members) => {
                    lost += self.flush(&mut batch).await?;
                    lost += usize::from(!self.send_to_each(packet, members).await?);
                }
                None => lost += 1,
            }
            if batch.len() == BATCH_LEN {
                lost += self.flush(&mut batch).await?;
            }
        }
        lost += self.flush(&mut batch).await?;
        let _ = self.batches.push(batch);
        Ok(lost)
    }

    async fn recv(&self) -> Result<Option<Buffer>> {
        // Every receive must be posted again, or the queue would run dry. If the pool has no free
        // buffer, drop the packet and reuse its buffer.
        let (replacement, packet) = match self.pair.recv().await {
            Ok(datagram) => match self.incoming.try_take() {
                Ok(fresh) => (fresh, Some(datagram.into_buffer())),
                Err(_) => (datagram.into_buffer(), None),
            },
            Err(failure) => {
                self.check_still_running(&failure)?;
                let error = failure.error().clone();
                (failure.into_inner().ok_or(error)?, None)
            }
        };
        // Ignore a failure here, so that the packets which had already arrived are delivered first.
        // A later `recv` returns the cause.
        let _ = self.pair.post_recv(replacement);
        Ok(packet)
    }
}
