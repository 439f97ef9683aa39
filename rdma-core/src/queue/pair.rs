//! A queue pair's life: made, connected, failed, destroyed.

use std::fmt;
use std::mem::ManuallyDrop;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use super::completion_queue::QueueShared;
use super::drain::{Drained, Order};
use super::ledger::Ledger;
use super::{CompletionQueue, QueuePairOptions, Shape};
use crate::{Endpoint, Error, ErrorKind, ProtectionDomain, Result, provider};

/// A reliable connection's send and receive queues. Clones are the same queue pair, and any
/// number of tasks and threads may use it at once.
///
/// Connect it by hand with [`endpoint`](Self::endpoint) and [`connect`](Self::connect), or through
/// the [connection manager](crate::cm). Receives can be posted before that. After any failure of a
/// posted operation the queue pair has failed for good, and everything on it reports that cause.
///
/// Dropping the last clone stops whatever is in flight. Tagged operations come out of the
/// completion queue as failures.
#[derive(Clone)]
pub struct QueuePair(pub(super) Arc<PairShared>);

pub(super) struct PairShared {
    pub provider: provider::QueuePair,
    pub ledger: Arc<Ledger>,
    pub queue: CompletionQueue,
    pub domain: ProtectionDomain,
    pub options: QueuePairOptions,
    /// The device's limit, kept here because every post checks it.
    pub request_len: usize,
    pub connected: AtomicBool,
    /// A connection has been started. There is never a second.
    claimed: AtomicBool,
    /// The queue that it takes receives from, which must outlive it.
    pub shared_receives: Option<QueuePair>,
}

impl QueuePair {
    /// A queue pair in `domain` whose operations finish on `queue`.
    pub fn new(
        domain: &ProtectionDomain,
        queue: &CompletionQueue,
        options: &QueuePairOptions,
    ) -> Result<Self> {
        options.check_for(domain.device())?;
        Self::assemble(domain, queue, (Shape::Connected, options), None, || {
            domain.raw().create_queue_pair(queue.raw(), options, None)
        })
    }

    /// Puts any kind of queue on the completion path. `create` makes the device's part, no deeper
    /// than `options` says.
    pub(crate) fn assemble(
        domain: &ProtectionDomain,
        queue: &CompletionQueue,
        (shape, options): (Shape, &QueuePairOptions),
        shared_receives: Option<Self>,
        create: impl FnOnce() -> Result<provider::QueuePair>,
    ) -> Result<Self> {
        let device = domain.device();
        if device != queue.device() {
            return Err(Error::invalid(format!(
                "the protection domain is on {} and the completion queue on {}; use one device",
                device.name(),
                queue.device().name()
            )));
        }
        let ledger = queue.admit(shape, options)?;
        let provider = create().inspect_err(|_| queue.0.order(Order::Retire(ledger.clone())))?;
        let number = provider.number();
        tracing::debug!(device = device.name(), number, ?shape, "queue pair created");
        Ok(Self(Arc::new(PairShared {
            provider,
            ledger,
            queue: queue.clone(),
            domain: domain.clone(),
            options: options.clone(),
            request_len: device.limits().request_len(),
            connected: AtomicBool::new(shape != Shape::Connected),
            claimed: AtomicBool::new(false),
            shared_receives,
        })))
    }

    /// The number that peers address the queue pair by.
    pub fn number(&self) -> u32 {
        self.0.provider.number()
    }

    /// The domain whose buffers can be posted here.
    pub fn domain(&self) -> &ProtectionDomain {
        &self.0.domain
    }

    /// What the peer needs for its [`connect`](Self::connect).
    pub fn endpoint(&self) -> Result<Endpoint> {
        self.0.provider.endpoint()
    }

    /// Connects to the peer's [`endpoint`](Self::endpoint), with the smaller of the two MTUs.
    /// Nothing is sent. Requests that reach a peer before it has connected too are retried, for
    /// as long as the peer timeout.
    pub fn connect(&self, peer: &Endpoint) -> Result<()> {
        let local = self.endpoint()?;
        local.check_peer(peer)?;
        self.claim()?;
        self.0.provider.connect(&local, peer).inspect_err(|error| self.fail(error.clone()))?;
        self.mark_connected();
        tracing::debug!(number = self.number(), %peer, "queue pair connected");
        Ok(())
    }

    /// Moves the queue pair to the error state. Everything in flight fails with `cause` and hands
    /// its buffers back; messages that have arrived can still be taken. An earlier cause stands.
    pub fn fail(&self, cause: Error) {
        let ledger = &self.0.ledger;
        // The real cause may be in the queue already: peers disconnect after refusing a request.
        self.shared_queue().drain_or_kick();
        let cause = ledger.cause.get_or_init(|| cause);
        match self.0.provider.fail() {
            Ok(()) => self.shared_queue().order(Order::Seal(ledger.clone())),
            Err(error) => {
                tracing::warn!(number = self.number(), %error, "queue pair will not flush");
                self.strand(cause);
            }
        }
    }

    /// Why the queue pair failed, if it is known to have.
    pub fn error(&self) -> Option<Error> {
        self.0.ledger.cause.get().cloned()
    }

    /// Fails the queue pair without counting on the device to flush.
    pub(crate) fn strand(&self, cause: &Error) {
        self.0.ledger.cause.get_or_init(|| cause.clone());
        let _ = self.0.provider.fail();
        self.shared_queue().drain_or_kick();
        self.0.ledger.strand(cause);
    }

    pub(crate) fn claim(&self) -> Result<()> {
        if self.0.claimed.swap(true, Ordering::Relaxed) {
            return Err(Error::invalid("a queue pair connects only once; make a new one"));
        }
        self.error().map_or(Ok(()), Err)
    }

    pub(crate) fn send_depth(&self) -> usize {
        self.0.options.send_depth
    }

    pub(crate) fn mark_connected(&self) {
        self.0.connected.store(true, Ordering::Release);
    }

    pub(crate) fn raw(&self) -> &provider::QueuePair {
        &self.0.provider
    }

    #[inline]
    pub(super) fn shared_queue(&self) -> &QueueShared {
        &self.0.queue.0
    }
}

impl Drop for PairShared {
    fn drop(&mut self) {
        // Leaked unless the device lets go, even if a waker or a subscriber panics first.
        let lent = ManuallyDrop::new((self.ledger.clone(), self.shared_receives.clone()));
        let dropped = || Error::new(ErrorKind::Disconnected, "the queue pair was dropped");
        self.ledger.cause.get_or_init(dropped);
        // Adapters discard a destroyed queue pair's completions, those of shared receives too.
        if self.shared_receives.is_some() && self.provider.fail().is_ok() {
            while self.queue.0.drain() == Drained::Partly {}
        }
        // SAFETY: this is the queue pair's last use.
        #[allow(unsafe_code)]
        let destroyed = unsafe { self.provider.destroy() };
        match destroyed {
            Ok(()) => {
                let (ledger, _) = ManuallyDrop::into_inner(lent);
                self.queue.0.order(Order::Retire(ledger));
            }
            Err(error) => {
                tracing::warn!(%error, "leaking the buffers of a queue pair");
                self.ledger.strand(&error);
            }
        }
    }
}

impl AsRef<Self> for QueuePair {
    fn as_ref(&self) -> &Self {
        self
    }
}

impl fmt::Debug for QueuePair {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("QueuePair")
            .field("device", &self.domain().device().name())
            .field("number", &self.number())
            .field("error", &self.0.ledger.cause.get())
            .finish()
    }
}
