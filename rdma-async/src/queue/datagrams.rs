//! Unreliable datagrams.

use rdma_core::{
    AddressHandle, Buffer, Datagram, DatagramOptions, Failure, ProtectionDomain, Request, Result,
    Wait, Work,
};
use tokio::task::coop::cooperative;

use super::wrapper::{Returned, fn_execute, impl_deref, returning_buffer};
use super::{CompletionQueue, default_queues};

/// An unreliable datagram (UD) queue pair, which exchanges one-packet messages with any number of
/// peers. Clones refer to the same queue pair.
///
/// A datagram can be lost or reordered, and is dropped if no receive is posted for it. This type
/// dereferences to [`rdma_core::DatagramPair`] for everything that does not wait.
///
/// # Examples
///
/// ```
/// use rdma_async::{DatagramOptions, DatagramPair, Device, ProtectionDomain};
///
/// # #[tokio::main(flavor = "current_thread")]
/// # async fn main() -> rdma_async::Result<()> {
/// let domain = ProtectionDomain::new(&Device::preferred()?)?;
/// let client = DatagramPair::new(&domain, &DatagramOptions::new())?;
/// let server = DatagramPair::new(&domain, &DatagramOptions::new())?;
/// server.post_recv(domain.allocate(server.mtu().bytes())?)?;
///
/// let mut greeting = domain.allocate(64)?;
/// greeting.copy_from(b"hello")?;
/// client.send_to(greeting, &client.address_handle(&server.address())?).await?;
/// let datagram = server.recv().await?;
/// assert_eq!(datagram.payload(), b"hello");
/// assert_eq!(datagram.sender().number(), client.address().number());
/// # Ok(())
/// # }
/// ```
#[doc(alias = "IBV_QPT_UD")]
#[derive(Clone, Debug)]
pub struct DatagramPair {
    pair: rdma_core::DatagramPair,
    _queue: CompletionQueue,
}

impl DatagramPair {
    /// Creates a queue pair in `domain`, on a completion queue that it shares with others of this
    /// runtime.
    ///
    /// # Errors
    ///
    /// Fails with [`InvalidInput`](crate::ErrorKind::InvalidInput) or
    /// [`Unsupported`](crate::ErrorKind::Unsupported) if the device cannot provide what `options`
    /// ask for, with [`AddressInUse`](crate::ErrorKind::AddressInUse) if the UDP port is taken, or
    /// with [`ResourcesExhausted`](crate::ErrorKind::ResourcesExhausted).
    ///
    /// # Panics
    ///
    /// Panics outside a tokio runtime that has I/O enabled.
    pub fn new(domain: &ProtectionDomain, options: &DatagramOptions) -> Result<Self> {
        default_queues::with_room(domain.device(), Wait::default(), options.room(), |queue| {
            Self::with_queue(domain, queue, options)
        })
    }

    /// Creates a queue pair in `domain` whose operations complete on `queue`.
    ///
    /// # Errors
    ///
    /// Fails as [`new`](Self::new) does, and if `queue` is on another device or has too little
    /// [room](CompletionQueue::room) left.
    pub fn with_queue(
        domain: &ProtectionDomain,
        queue: &CompletionQueue,
        options: &DatagramOptions,
    ) -> Result<Self> {
        let pair = rdma_core::DatagramPair::new(domain, &queue.0.queue, options)?;
        Ok(Self { pair, _queue: queue.clone() })
    }

    fn_execute! {
        /// Sends a request that is addressed with [`Request::to`], or a `Vec` of them as a batch.
    }

    /// Sends `buffer` as one datagram, and returns it once it has been sent. That does not show
    /// that it arrived.
    ///
    /// # Errors
    ///
    /// Fails as [`execute`](Self::execute) does, for example if the datagram exceeds the MTU.
    ///
    /// # Cancel safety
    ///
    /// If cancelled, the datagram either was never posted or is sent whole.
    #[inline]
    pub fn send_to(
        &self,
        buffer: Buffer,
        destination: &AddressHandle,
    ) -> impl Future<Output = Returned> + Send + use<'_> {
        returning_buffer(self.pair.execute(Request::send(buffer).to(destination)))
    }

    /// Waits for a datagram to arrive in a [posted](rdma_core::DatagramPair::post_recv) receive,
    /// and returns the oldest.
    ///
    /// # Errors
    ///
    /// Fails if that receive failed, or once the queue pair has.
    /// [`error`](rdma_core::DatagramPair::error) tells the two apart.
    ///
    /// # Cancel safety
    ///
    /// Cancelling loses nothing, because the receives belong to the queue pair and not to the
    /// future.
    pub async fn recv(&self) -> Result<Datagram, Failure<Buffer>> {
        cooperative(self.pair.recv()).await
    }
}

impl_deref!(DatagramPair, pair: rdma_core::DatagramPair);
