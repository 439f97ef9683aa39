//! A datagram queue pair, which keeps the route header out of its user's buffers.

use std::sync::Arc;

use crossbeam_queue::ArrayQueue;

use crate::address::{DatagramAddress, Gid, Lid, LinkLayer, Mtu};
use crate::buffer::Buffer;
use crate::description::Capabilities;
use crate::error::{Error, ErrorKind, Result};
use crate::memory::{BufferPool, ProtectionDomain};
use crate::options::DatagramOptions;
use crate::queue::{CompletionQueue, Operation, QueuePair, QueuePairType};
use crate::wire::grh::{self, GRH_LEN};
use crate::wire::roce::MASK_24;
use crate::work::{AddressHandle, Completion, Failure, Request, Work};

/// An unreliable datagram (UD) queue pair: messages of one packet, to and from any number of
/// peers. Clones are the same queue pair.
///
/// A datagram can be lost or overtaken, and one that finds no receive is dropped. A send's
/// completion means only that it has left.
///
/// # Examples
///
/// ```
/// use rdma_core::*;
///
/// let domain = ProtectionDomain::new(&Device::open(Device::SOFT)?)?;
/// let (queue, _channel) = CompletionQueue::new(domain.device(), &CompletionQueueOptions::new())?;
/// let pair = DatagramPair::new(&domain, &queue, &DatagramOptions::new())?;
/// pair.post_recv(domain.allocate(pair.mtu().bytes())?)?;
/// let to_itself = pair.address_handle(&pair.address())?;
/// pair.try_submit(1, Request::send(domain.allocate(8)?).to(&to_itself))?;
/// # Ok::<_, rdma_core::Error>(())
/// ```
#[doc(alias("UD", "IBV_QPT_UD"))]
#[derive(Clone, Debug)]
pub struct DatagramPair(Arc<Shared>);

#[derive(Debug)]
struct Shared {
    pair: QueuePair,
    address: DatagramAddress,
    mtu: Mtu,
    /// There is one list for each receive that could still be posted. It holds the buffer for the
    /// route header, and has the capacity for the user's buffer.
    headers: ArrayQueue<Vec<Buffer>>,
}

/// A received datagram.
#[derive(Debug)]
pub struct Datagram {
    completion: Completion,
    sender: DatagramAddress,
}

impl DatagramPair {
    /// A queue pair in `domain` whose operations finish on `queue`.
    ///
    /// # Errors
    ///
    /// As for [`QueuePair::new`], and `Unsupported` if the device has no datagrams or cannot give
    /// the number or the UDP port that is asked for.
    pub fn new(
        domain: &ProtectionDomain,
        queue: &CompletionQueue,
        options: &DatagramOptions,
    ) -> Result<Self> {
        let device = domain.device();
        device.info().require(Capabilities::DATAGRAMS)?;
        if let Some(number) = options.number {
            device.info().require(Capabilities::CHOSEN_NUMBERS)?;
            check_number(number)?;
        }
        if options.q_key >> 31 != 0 {
            return Err(Error::invalid("queue keys from 2^31 on are reserved; choose a lower one"));
        }
        options.pair.check_unconnected()?;
        // A receive needs two segments: one for the route header, and one for the payload.
        let sizes = options.pair.clone().max_segments(options.pair.max_segments.max(2));
        sizes.check_for(device.info())?;
        let options = options.clone().queue_pair(sizes);

        let depth = options.pair.receive_depth;
        let (pool, headers) = (BufferPool::new(domain, GRH_LEN, depth)?, ArrayQueue::new(depth));
        for _ in 0..depth {
            let mut buffers = Vec::with_capacity(2);
            buffers.push(pool.try_take()?);
            let _ = headers.push(buffers);
        }
        let (address, mtu) = device.raw().datagram_port(&options)?;
        let pair_type = (QueuePairType::Datagrams(mtu), &options.pair);
        let create = || domain.raw().create_datagram_pair(queue.raw(), &options);
        let pair = QueuePair::with_type(domain, queue, pair_type, create)?;
        let mut address =
            DatagramAddress { number: pair.number(), ..address.with_q_key(options.q_key) };
        if let Some(port) = pair.raw().datagrams().udp_port() {
            address = address.with_udp_port(port);
        }
        Ok(Self(Arc::new(Shared { pair, address, mtu, headers })))
    }

    /// What peers send to.
    pub fn address(&self) -> DatagramAddress {
        self.0.address
    }

    /// The longest datagram.
    pub fn mtu(&self) -> Mtu {
        self.0.mtu
    }

    /// The domain whose buffers can be posted here.
    pub fn domain(&self) -> &ProtectionDomain {
        self.0.pair.domain()
    }

    /// Why the queue pair has stopped, if it has. One operation can fail while it goes on.
    pub fn error(&self) -> Option<Error> {
        self.0.pair.error()
    }

    /// Prepares to send to `address`, such as a datagram's [sender](Datagram::sender).
    ///
    /// Keep the handle: a RoCE adapter's driver looks the neighbour up here, and blocks for up to
    /// a second if it is not known.
    ///
    /// # Errors
    ///
    /// `InvalidInput` if the address is on another link layer or in another partition, and
    /// `Unreachable` if no route leads there.
    #[doc(alias("ibv_create_ah"))]
    pub fn address_handle(&self, address: &DatagramAddress) -> Result<AddressHandle> {
        check_number(address.number)?;
        let ours = self.0.address.link_layer;
        if address.link_layer != ours {
            let message = format!("cannot send to {address}: this port is on {ours}");
            return Err(Error::invalid(message));
        }
        let handle = self.0.pair.raw().datagrams().create_address_handle(address)?;
        Ok(AddressHandle::new(handle, *address, self.domain().id()))
    }

    /// Sends a request that is addressed with [`Request::to`], or a batch of them. See
    /// [`QueuePair::execute`], also for what cancelling does.
    #[inline]
    pub fn execute(&self, work: impl Into<Work>) -> Operation<'_> {
        self.0.pair.execute(work)
    }

    /// See [`QueuePair::try_submit`].
    #[inline]
    pub fn try_submit(&self, tag: u64, work: impl Into<Work>) -> Result<(), Failure<Work>> {
        self.0.pair.try_submit(tag, work)
    }

    /// Posts a receive, whose capacity must be at least the [MTU](Self::mtu): on some adapters a
    /// datagram that does not fit stops the queue pair. Fails with [`ErrorKind::WouldBlock`] if
    /// there is no [room](Self::receive_room).
    pub fn post_recv(&self, buffer: Buffer) -> Result<(), Failure<Buffer>> {
        let (capacity, mtu) = (buffer.capacity(), self.0.mtu);
        if capacity < mtu.bytes() {
            let message =
                format!("a datagram's receive needs the MTU's {mtu} bytes, not {capacity}");
            return Err(Failure::new(Error::invalid(message), buffer));
        }
        let Some(mut buffers) = self.0.headers.pop() else {
            let message = "the queue is full; take some of its datagrams first";
            return Err(Failure::new(Error::new(ErrorKind::WouldBlock, message), buffer));
        };
        buffers.push(buffer);
        self.0.pair.post_recv(buffers).map_err(|failure| self.without_header(failure))
    }

    /// How many more receives can be posted now.
    pub fn receive_room(&self) -> usize {
        self.0.headers.len()
    }

    /// Takes the oldest datagram that has arrived.
    ///
    /// # Errors
    ///
    /// A receive that failed hands its buffer back. See [`error`](Self::error) for whether the
    /// queue pair goes on.
    ///
    /// # Cancel safety
    ///
    /// Cancelling loses nothing, because the receives belong to the queue pair.
    pub async fn recv(&self) -> Result<Datagram, Failure<Buffer>> {
        let completion =
            self.0.pair.recv().await.map_err(|failure| self.without_header(failure))?;
        let Completion { work, mut report } = completion;
        let sender = report.sender();
        let header = work.requests()[0].buffers[0].first_chunk();
        let gid = header.filter(|_| sender.has_route_header).and_then(grh::source);
        let ours = self.0.address;
        let mut address = DatagramAddress {
            number: sender.number,
            gid: gid.unwrap_or(Gid::new([0; 16])),
            udp_port: None,
            ..ours
        };
        if ours.link_layer == LinkLayer::InfiniBand {
            address.lid = Lid::new(sender.link);
            address.path = address.path.service_level(sender.service_level);
        } else if self.0.pair.raw().datagrams().udp_port().is_some() {
            address = address.with_udp_port(sender.link);
        }
        report.len = report.len.saturating_sub(GRH_LEN as u32);
        let payload = self.take_payload(work).expect("a receive was posted with its payload");
        let work = Request::receive(payload.into()).into();
        Ok(Datagram { completion: Completion { work, report }, sender: address })
    }

    fn without_header(&self, failure: Failure<Work>) -> Failure<Buffer> {
        failure.and_then(|work| self.take_payload(work))
    }

    fn take_payload(&self, work: Work) -> Option<Buffer> {
        let mut buffers = work.into_first()?.into_buffers().into_vec();
        let payload = buffers.pop();
        let _ = self.0.headers.push(buffers);
        payload
    }
}

fn check_number(number: u32) -> Result<()> {
    if (2..MASK_24).contains(&number) {
        return Ok(());
    }
    let limit = MASK_24 - 1;
    Err(Error::invalid(format!("a queue pair's number is from 2 to {limit}, not {number}")))
}

impl Datagram {
    /// Where it came from, and so where a reply goes. The queue key is this end's own.
    pub fn sender(&self) -> DatagramAddress {
        self.sender
    }

    /// The bytes that were sent.
    pub fn payload(&self) -> &[u8] {
        &self.completion.requests()[0].buffers[0]
    }

    /// The value that the sender [added](Request::with_immediate).
    pub fn immediate(&self) -> Option<u32> {
        self.completion.immediate()
    }

    /// See [`Completion::timestamp`].
    pub fn timestamp(&self) -> Option<crate::work::Timestamp> {
        self.completion.timestamp()
    }

    /// See [`Completion::wall_clock`].
    pub fn wall_clock(&self) -> Option<std::time::SystemTime> {
        self.completion.wall_clock()
    }

    /// The buffer that holds the payload.
    pub fn into_buffer(self) -> Buffer {
        self.completion.into_buffer().expect("a datagram has its payload")
    }
}
