//! Requests, alone and in batches.

use std::slice;

use super::{Report, Status, WorkKind};
use crate::buffer::{Buffer, Buffers, RemoteRegion};
use crate::work::AddressHandle;

/// What a [`Request`] does.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
#[repr(u64)]
pub enum RequestKind {
    /// Sends a message into one of the peer's receives.
    Send,
    /// Writes into the peer's exposed memory.
    Write,
    /// Reads from the peer's exposed memory.
    Read,
    /// Takes a message, or the immediate data of a peer's write.
    Receive,
    /// Adds to a 64-bit word of the peer's exposed memory.
    FetchAdd,
    /// Replaces a 64-bit word of the peer's exposed memory if it has an expected value.
    CompareSwap,
    /// Opens the memory window of a [`Grant`](crate::Grant). Only the library makes such requests.
    BindWindow,
    /// Closes the memory window of a grant. Only the library makes such requests.
    InvalidateWindow,
}

impl RequestKind {
    #[inline]
    pub(crate) fn is_atomic(self) -> bool {
        matches!(self, Self::FetchAdd | Self::CompareSwap)
    }

    /// Whether the peer answers with data.
    #[inline]
    pub(crate) fn fetches(self) -> bool {
        self == Self::Read || self.is_atomic()
    }
}

/// One operation, with the buffers that it owns.
///
/// Sends and writes no longer than the queue pair's inline limit are posted inline.
///
/// # Examples
///
/// ```
/// use rdma_core::*;
///
/// let domain = ProtectionDomain::new(&Device::open(Device::SOFT)?)?;
/// # let remote = RemoteRegion::new(0, 4096, 0);
/// // One doorbell writes a page, and then tells the peer with a message.
/// let batch = Work::from(vec![
///     Request::write(domain.allocate(4096)?, remote),
///     Request::send(Buffers::default()).with_immediate(7),
/// ]);
/// assert_eq!(batch.requests()[1].kind(), RequestKind::Send);
/// # Ok::<_, rdma_core::Error>(())
/// ```
#[doc(alias("ibv_send_wr", "ibv_recv_wr", "WQE"))]
// The layout is chosen for speed. The enums that wrap a request store their tags in `kind`, which
// is a whole word after whole 16-byte pieces. So every move copies a request in the same pieces,
// and no load spans two recent stores, which would stall the CPU's store forwarding.
#[derive(Debug)]
#[repr(C)]
pub struct Request {
    pub(crate) buffers: Buffers,
    pub(crate) remote_address: u64,
    pub(crate) remote_key: u32,
    /// How much the remote region holds, saturated; longer requests are refused before posting.
    pub(crate) remote_len: u32,
    pub(crate) immediate: Option<u32>,
    /// An atomic operation's operands: what is added or expected, and what is swapped in. A
    /// request for a window has the provider's binding in the first.
    pub(crate) operands: [u64; 2],
    pub(crate) destination: Option<AddressHandle>,
    /// Non-zero if the request is fenced. It is a whole word to keep the layout described above.
    fence: u64,
    pub(crate) kind: RequestKind,
}

impl Request {
    const NOWHERE: RemoteRegion = RemoteRegion::new(0, u64::MAX, 0);

    #[inline]
    fn new(kind: RequestKind, buffers: Buffers, remote: RemoteRegion) -> Self {
        Self {
            buffers,
            remote_address: remote.address(),
            remote_key: remote.key(),
            remote_len: remote.len().try_into().unwrap_or(u32::MAX),
            immediate: None,
            kind,
            operands: [0; 2],
            destination: None,
            fence: 0,
        }
    }

    /// Sends the contents of `buffers` as one message.
    #[doc(alias("IBV_WR_SEND"))]
    #[inline]
    pub fn send(buffers: impl Into<Buffers>) -> Self {
        Self::new(RequestKind::Send, buffers.into(), Self::NOWHERE)
    }

    /// Writes the contents of `buffers` to the start of `remote`.
    #[doc(alias("IBV_WR_RDMA_WRITE"))]
    #[inline]
    pub fn write(buffers: impl Into<Buffers>, remote: RemoteRegion) -> Self {
        Self::new(RequestKind::Write, buffers.into(), remote)
    }

    /// Fills `buffers`, up to their lengths, from the start of `remote`. If they are all empty, as
    /// they come from a pool, they take as much of `remote` as they have room for.
    #[doc(alias("IBV_WR_RDMA_READ"))]
    #[inline]
    pub fn read(buffers: impl Into<Buffers>, remote: RemoteRegion) -> Self {
        let mut request = Self::new(RequestKind::Read, buffers.into(), remote);
        if request.buffers.total_len() == 0 {
            request.buffers.set_filled_len(request.remote_len);
        }
        request
    }

    /// Adds `addend`, wrapping, to the word at the start of `remote`, which must be aligned to 8
    /// bytes and exposed with [`Access::ATOMIC`](crate::Access::ATOMIC). The word's old value goes
    /// into `result`, which must be 8 bytes long; see [`fetched`](crate::Completion::fetched).
    ///
    /// It is atomic among the operations of the peer's device, not with the peer's own accesses.
    #[doc(alias("IBV_WR_ATOMIC_FETCH_AND_ADD"))]
    #[inline]
    pub fn fetch_add(result: Buffer, remote: RemoteRegion, addend: u64) -> Self {
        Self { operands: [addend, 0], ..Self::new(RequestKind::FetchAdd, result.into(), remote) }
    }

    /// Replaces the word at the start of `remote` with `new` if it is `expected`. Otherwise as
    /// [`fetch_add`](Self::fetch_add).
    #[doc(alias("IBV_WR_ATOMIC_CMP_AND_SWP"))]
    #[inline]
    pub fn compare_swap(result: Buffer, remote: RemoteRegion, expected: u64, new: u64) -> Self {
        let request = Self::new(RequestKind::CompareSwap, result.into(), remote);
        Self { operands: [expected, new], ..request }
    }

    /// Addresses a send on a [`DatagramPair`](crate::DatagramPair). The request keeps the handle
    /// alive.
    #[inline]
    #[must_use]
    pub fn to(self, destination: &AddressHandle) -> Self {
        Self { destination: Some(destination.clone()), ..self }
    }

    /// A write of no bytes, which needs no key and which the peer's application never sees. It
    /// only shows that the peer still answers, and [`flush`](crate::QueuePair::flush) ignores it.
    pub fn probe() -> Self {
        Self::write(Buffers::default(), Self::NOWHERE)
    }

    #[inline]
    fn is_probe(&self) -> bool {
        self.buffers.is_empty() && self.kind == RequestKind::Write && self.immediate.is_none()
    }

    /// This is not public, because a receive that a future owned would lose its message when that
    /// future was cancelled.
    #[inline]
    pub(crate) fn receive(buffers: Buffers) -> Self {
        Self::new(RequestKind::Receive, buffers, Self::NOWHERE)
    }

    /// Binds or invalidates a window. `binding` is the provider's own description of it, and
    /// `keeper` is an empty buffer that keeps the window alive.
    pub(crate) fn for_window(kind: RequestKind, binding: u64, keeper: Buffer) -> Self {
        Self { operands: [binding, 0], ..Self::new(kind, keeper.into(), Self::NOWHERE) }
    }

    /// Adds a value to a send or a write, which the peer finds in [`Completion::immediate`]. A
    /// write then uses up one of the peer's receives. The value is big-endian on the wire.
    ///
    /// [`Completion::immediate`]: crate::Completion::immediate
    #[doc(alias("imm_data", "IBV_WR_RDMA_WRITE_WITH_IMM", "IBV_WR_SEND_WITH_IMM"))]
    #[inline]
    #[must_use]
    pub fn with_immediate(mut self, value: u32) -> Self {
        self.immediate = Some(value);
        self
    }

    /// Holds the request back until every earlier READ and atomic operation on its queue pair has
    /// finished: verbs' `IBV_SEND_FENCE`. Without it, a later write can change what an earlier
    /// READ returns. Only a connected queue pair takes it.
    ///
    /// # Examples
    ///
    /// ```
    /// # use rdma_core::{Buffer, RemoteRegion, Request};
    /// fn read_then_replace(old: Buffer, new: Buffer, remote: RemoteRegion) -> Vec<Request> {
    ///     vec![Request::read(old, remote), Request::write(new, remote).with_fence()]
    /// }
    /// ```
    #[doc(alias("IBV_SEND_FENCE"))]
    #[inline]
    #[must_use]
    pub fn with_fence(mut self) -> Self {
        self.fence = 1;
        self
    }

    #[inline]
    pub(crate) fn is_fenced(&self) -> bool {
        self.fence != 0
    }

    /// What the request does.
    pub fn kind(&self) -> RequestKind {
        self.kind
    }

    /// The request's buffers.
    pub fn buffers(&self) -> &[Buffer] {
        &self.buffers
    }

    /// The request's buffers, to refill before posting it again.
    pub fn buffers_mut(&mut self) -> &mut [Buffer] {
        &mut self.buffers
    }

    /// Takes the buffers out.
    #[inline]
    pub fn into_buffers(self) -> Buffers {
        self.buffers
    }
}

/// What one operation posts: a [`Request`], or a `Vec` of them as a batch.
///
/// A batch is posted in order behind one doorbell. Only its last request is signalled, so it
/// costs one completion.
#[derive(Debug)]
pub struct Work(Requests);

#[derive(Debug)]
enum Requests {
    One(Request),
    Batch(Vec<Request>),
}

impl Work {
    /// The requests, in order.
    #[inline]
    pub fn requests(&self) -> &[Request] {
        match &self.0 {
            Requests::One(request) => slice::from_ref(request),
            Requests::Batch(requests) => requests,
        }
    }

    /// The requests, to refill before posting them again.
    #[inline]
    pub fn requests_mut(&mut self) -> &mut [Request] {
        match &mut self.0 {
            Requests::One(request) => slice::from_mut(request),
            Requests::Batch(requests) => requests,
        }
    }

    /// Takes the requests out. Allocates if this is not a batch.
    pub fn into_requests(self) -> Vec<Request> {
        match self.0 {
            Requests::One(request) => vec![request],
            Requests::Batch(requests) => requests,
        }
    }

    /// The first buffer of the first request. Any others are dropped.
    #[inline(always)]
    pub fn into_buffer(self) -> Option<Buffer> {
        self.into_first()?.buffers.into_first()
    }

    /// The request, unless this is a batch.
    #[inline(always)]
    pub(crate) fn single(&self) -> Option<&Request> {
        if let Requests::One(request) = &self.0 { Some(request) } else { None }
    }

    /// The request, or else the requests of a batch.
    #[inline(always)]
    pub(crate) fn into_single(self) -> Result<Request, Vec<Request>> {
        match self.0 {
            Requests::One(request) => Ok(request),
            Requests::Batch(requests) => Err(requests),
        }
    }

    /// Drops the requests, and returns the `Vec` that a batch had them in.
    pub(crate) fn into_emptied(self) -> Option<Vec<Request>> {
        let Requests::Batch(mut requests) = self.0 else { return None };
        requests.clear();
        Some(requests)
    }

    #[inline]
    pub(crate) fn into_first(self) -> Option<Request> {
        match self.0 {
            Requests::One(request) => Some(request),
            Requests::Batch(requests) => requests.into_iter().next(),
        }
    }

    #[inline]
    pub(crate) fn kind_of(requests: &[Request]) -> WorkKind {
        match requests {
            [only] if only.kind == RequestKind::Receive => WorkKind::Receive,
            [only] if only.is_probe() => WorkKind::Probe,
            all if all.iter().any(|request| request.kind == RequestKind::Send) => WorkKind::Message,
            _ => WorkKind::OneSided,
        }
    }

    /// Sets the lengths of a finished receive's buffers to what they have been filled with.
    #[inline(always)]
    pub(crate) fn set_received_len(&mut self, report: &Report) {
        let is_filled = report.status() == Status::SUCCESS && !report.is_remote_write();
        if let Requests::One(request) = &mut self.0 {
            request.buffers.set_filled_len(if is_filled { report.len } else { 0 });
        }
    }

    #[inline]
    pub(crate) fn is_receive(&self) -> bool {
        matches!(&self.0, Requests::One(request) if request.kind == RequestKind::Receive)
    }
}

impl From<Request> for Work {
    #[inline]
    fn from(request: Request) -> Self {
        Self(Requests::One(request))
    }
}

impl From<Vec<Request>> for Work {
    #[inline]
    fn from(requests: Vec<Request>) -> Self {
        Self(Requests::Batch(requests))
    }
}
