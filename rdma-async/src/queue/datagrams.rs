//! Unreliable datagrams.

use std::ops::Deref;

use futures::FutureExt;
use tokio::task::coop::cooperative;

use super::pair::{Returned, only_buffer};
use super::{CompletionQueue, shared};
use crate::{
    AddressHandle, Buffer, Completion, Datagram, DatagramOptions, Failure, ProtectionDomain,
    Request, Result, Wait, Work,
};

/// An unreliable datagram (UD) queue pair: messages of one packet, to and from any number of
/// peers. Clones are the same queue pair.
///
/// It dereferences to rdma-core's for all that does not wait:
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
///
/// A datagram can be lost or overtaken, and one that finds no receive is dropped.
#[derive(Clone, Debug)]
pub struct DatagramPair {
    pair: rdma_core::DatagramPair,
    _queue: CompletionQueue,
}

impl DatagramPair {
    /// A queue pair in `domain`, on a completion queue that it shares with others of this runtime.
    ///
    /// # Panics
    ///
    /// Outside a tokio runtime with I/O enabled.
    pub fn new(domain: &ProtectionDomain, options: &DatagramOptions) -> Result<Self> {
        shared::with_room(domain.device(), Wait::default(), options.room(), |queue| {
            Self::with_queue(domain, queue, options)
        })
    }

    /// A queue pair in `domain` whose operations finish on `queue`.
    pub fn with_queue(
        domain: &ProtectionDomain,
        queue: &CompletionQueue,
        options: &DatagramOptions,
    ) -> Result<Self> {
        let pair = rdma_core::DatagramPair::new(domain, &queue.0.queue, options)?;
        Ok(Self { pair, _queue: queue.clone() })
    }

    /// Sends a request that is addressed with [`Request::to`], or a `Vec` of them as a batch.
    ///
    /// Cancelled, the work either was never posted or runs to its end.
    #[inline]
    pub fn execute<W: Into<Work>>(
        &self,
        work: W,
    ) -> impl Future<Output = Result<Completion, Failure<Work>>> + Send + use<'_, W> {
        cooperative(self.pair.execute(work))
    }

    /// Sends `buffer` as one datagram, and returns it once that has left.
    ///
    /// Cancelled, the datagram either was never posted or goes out whole.
    #[inline]
    pub fn send_to(
        &self,
        buffer: Buffer,
        destination: &AddressHandle,
    ) -> impl Future<Output = Returned> + Send + use<'_> {
        self.execute(Request::send(buffer).to(destination)).map(only_buffer)
    }

    /// Takes the oldest datagram that has arrived in a [posted](rdma_core::DatagramPair::post_recv)
    /// receive.
    ///
    /// Cancelling loses nothing: the receives belong to the queue pair.
    pub async fn recv(&self) -> Result<Datagram, Failure<Buffer>> {
        cooperative(self.pair.recv()).await
    }
}

impl Deref for DatagramPair {
    type Target = rdma_core::DatagramPair;

    #[inline]
    fn deref(&self) -> &Self::Target {
        &self.pair
    }
}
