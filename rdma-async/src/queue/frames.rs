//! Whole Ethernet frames.

use rdma_core::{Buffer, Failure, FrameOptions, ProtectionDomain, Request, Result, Work};

use super::wrapper::{Returned, fn_execute, impl_deref, returning_buffer};
use super::{CompletionQueue, ReceiveQueue};

/// A queue pair that sends and receives whole Ethernet frames, from the destination address up to
/// but not including the checksum. Clones refer to the same queue pair.
///
/// It dereferences to its [`ReceiveQueue`].
///
/// # Examples
///
/// ```no_run
/// use rdma_async::*;
///
/// # async fn run(device: Device) -> Result<()> {
/// let domain = ProtectionDomain::new(&device)?;
/// let queue = CompletionQueue::new(&device, &CompletionQueueOptions::new())?;
/// let options = FrameOptions::new().interface("eth0").everything();
/// let pair = RawPacketPair::with_queue(&domain, &queue, &options)?;
/// pair.post_recv(domain.allocate(2048)?)?;
/// println!("a frame of {} bytes", pair.recv().await?.byte_len());
/// # Ok(()) }
/// ```
#[doc(alias = "IBV_QPT_RAW_PACKET")]
#[derive(Clone, Debug)]
pub struct RawPacketPair {
    pair: rdma_core::RawPacketPair,
    receives: ReceiveQueue,
}

impl RawPacketPair {
    /// Creates a queue pair in `domain` whose operations complete on `queue`.
    ///
    /// # Errors
    ///
    /// Fails with [`PermissionDenied`](crate::ErrorKind::PermissionDenied) without `CAP_NET_RAW`,
    /// [`Unsupported`](crate::ErrorKind::Unsupported) if the device lacks raw packets or a feature
    /// in `options`, and [`NoDevice`](crate::ErrorKind::NoDevice) if it does not have the
    /// interface.
    pub fn with_queue(
        domain: &ProtectionDomain,
        queue: &CompletionQueue,
        options: &FrameOptions,
    ) -> Result<Self> {
        let pair = rdma_core::RawPacketPair::new(domain, &queue.0.queue, options)?;
        Ok(Self { receives: ReceiveQueue::wrap(&pair, queue), pair })
    }

    fn_execute! {
        /// Sends the frame of a [`Request::send`], or a `Vec` of them as a batch.
    }

    /// Sends `frame`, and returns it once it has been sent.
    ///
    /// # Errors
    ///
    /// Fails as [`execute`](Self::execute) does, and hands the frame back.
    ///
    /// # Cancel safety
    ///
    /// If cancelled, the frame either was never posted or is sent whole.
    #[inline]
    pub fn send(&self, frame: Buffer) -> impl Future<Output = Returned> + Send {
        returning_buffer(self.pair.execute(Request::send(frame)))
    }
}

impl_deref!(RawPacketPair, receives: ReceiveQueue);

/// Spreads received frames over several work queues by a hash of their flow (receive-side scaling),
/// so that each queue can have its own thread. See [`rdma_core::HashingPair`].
///
/// Dropping it stops the queues.
#[doc(alias("RSS", "ibv_create_rwq_ind_table"))]
#[derive(Debug)]
pub struct HashingPair {
    _pair: rdma_core::HashingPair,
    queues: Vec<ReceiveQueue>,
}

impl HashingPair {
    /// Creates a work queue for each of `queues`, on which its receives complete. The same
    /// completion queue may be given more than once.
    ///
    /// # Errors
    ///
    /// Fails as [`RawPacketPair::with_queue`] does, and with
    /// [`InvalidInput`](crate::ErrorKind::InvalidInput) unless the number of queues is a power of
    /// two up to 256.
    pub fn with_queues(
        domain: &ProtectionDomain,
        queues: &[CompletionQueue],
        options: &FrameOptions,
    ) -> Result<Self> {
        let inner: Vec<_> = queues.iter().map(|queue| queue.0.queue.clone()).collect();
        let _pair = rdma_core::HashingPair::new(domain, &inner, options)?;
        let queues = _pair.queues().iter().zip(queues);
        Ok(Self {
            queues: queues.map(|(work, queue)| ReceiveQueue::wrap(work, queue)).collect(),
            _pair,
        })
    }

    /// The work queues, in the order of their completion queues.
    pub fn queues(&self) -> &[ReceiveQueue] {
        &self.queues
    }
}
