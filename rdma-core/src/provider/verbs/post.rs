//! Turns requests into work requests and posts them.

#![allow(unsafe_code)]

use std::cell::Cell;
use std::mem::MaybeUninit;
use std::ptr::{self, NonNull};

use arrayvec::ArrayVec;
use libc::c_int;
use zerocopy::FromZeros;

use super::abi::*;
use super::datagrams::AddressHandle;
use super::{QueuePair, status};
use crate::buffer::Buffer;
use crate::error::Error;
use crate::options::MAX_SEGMENTS;
use crate::provider::api::{self, ChainedReceive, PostError, QueuePair as _, RECEIVE_CHAIN};
use crate::work::{Posted, Request, RequestKind, WorkId};

type Segments = ArrayVec<ibv_sge, MAX_SEGMENTS>;

thread_local! {
    /// Scratch space for a batch's work requests and segments. It keeps its capacity, so posting
    /// allocates only when a batch is larger than any before.
    static CHAIN: Cell<(Vec<ibv_send_wr>, Vec<ibv_sge>)> = const { Cell::new((Vec::new(), Vec::new())) };
}

/// What the list of a request without segments points to. irdma, erdma and cxgb4 read a list's first
/// element whatever its length, and irdma then sends the bytes that the element names.
const NO_SEGMENT: ibv_sge = ibv_sge { addr: 0, length: 0, lkey: 0 };

/// Returns the buffer's segment, or `None` if it is empty, because some devices read a length of 0
/// as 2 GiB.
#[inline(always)]
fn segment_of(buffer: &Buffer, whole: bool) -> Option<ibv_sge> {
    // SAFETY: only the span's address and length are used here.
    let span = unsafe { buffer.span(whole) };
    let length = span.len() as u32;
    (length > 0).then(|| ibv_sge { addr: span.address(), length, lkey: buffer.local_key() })
}

/// Builds the work request of a receive, and passes it to `post`.
///
/// # Safety
///
/// The request must be valid until it has been posted.
#[inline]
pub(super) unsafe fn receive(
    request: NonNull<Request>,
    wr_id: u64,
    post: impl FnOnce(*mut ibv_recv_wr, *mut *mut ibv_recv_wr) -> c_int,
) -> c_int {
    let mut segments = Segments::new();
    // SAFETY: the caller's promise.
    for buffer in unsafe { request.as_ref() }.buffers.iter() {
        segment_of(buffer, true).map(|segment| segments.try_push(segment));
    }
    let num_sge = segments.len() as c_int;
    if segments.is_empty() {
        segments.push(NO_SEGMENT);
    }
    let sg_list = segments.as_mut_ptr();
    post(&mut ibv_recv_wr { wr_id, next: ptr::null_mut(), sg_list, num_sge }, &mut ptr::null_mut())
}

/// Builds the linked work requests of `chain`, with `mark` added to their ids, and passes them to
/// `post`. A failure gives how many were posted, and the device's code.
///
/// # Safety
///
/// The requests must be valid until they have been posted.
pub(super) unsafe fn receives(
    chain: &[ChainedReceive],
    mark: u64,
    post: impl FnOnce(*mut ibv_recv_wr, *mut *mut ibv_recv_wr) -> c_int,
) -> Result<(), (usize, c_int)> {
    let mut segments = ArrayVec::<_, RECEIVE_CHAIN>::new();
    let mut works = ArrayVec::<_, RECEIVE_CHAIN>::new();
    for &(request, id) in chain {
        // SAFETY: the caller's promise.
        let buffer = unsafe { request.as_ref() }.buffers.single();
        let segment = buffer.and_then(|buffer| segment_of(buffer, true));
        let (next, sg_list, num_sge) = (ptr::null_mut(), ptr::null_mut(), segment.is_some().into());
        works.push(ibv_recv_wr { wr_id: id.0 | mark, next, sg_list, num_sge });
        segments.push(segment.unwrap_or(NO_SEGMENT));
    }
    let (first, list) = (works.as_mut_ptr(), segments.as_mut_ptr());
    // SAFETY: both arrays have an element for each request, and neither changes from here on.
    unsafe {
        for index in 0..chain.len() {
            let work = first.add(index);
            (*work).sg_list = list.add(index);
            (*work).next = if index + 1 < chain.len() { work.add(1) } else { ptr::null_mut() };
        }
    }
    let mut refused = ptr::null_mut();
    match post(first, &mut refused) {
        0 => Ok(()),
        // If the driver names no request, it may have all of them.
        code => {
            let posted = (0..chain.len()).find(|&index| first.wrapping_add(index) == refused);
            Err((posted.unwrap_or(chain.len()), code))
        }
    }
}

/// Builds a work request in `place`, except for its list of segments.
#[inline(always)]
fn describe<'a>(
    place: &'a mut MaybeUninit<ibv_send_wr>,
    request: &Request,
    (id, followers): (WorkId, usize),
    may_inline: bool,
) -> &'a mut ibv_send_wr {
    let (immediate, is_write) = (request.immediate, request.kind == RequestKind::Write);
    let opcodes = match is_write {
        true => [IBV_WR_RDMA_WRITE, IBV_WR_RDMA_WRITE_WITH_IMM],
        false => [IBV_WR_SEND, IBV_WR_SEND_WITH_IMM],
    };
    let mut target = Target::new_zeroed();
    target.rdma = RdmaTarget { remote_addr: request.remote_address, rkey: request.remote_key };
    let work = place.write(ibv_send_wr {
        wr_id: id.followed_by(followers).0,
        next: ptr::null_mut(),
        sg_list: ptr::null_mut(),
        num_sge: 1,
        opcode: if immediate.is_some() { opcodes[1] } else { opcodes[0] },
        send_flags: if followers == 0 { IBV_SEND_SIGNALED } else { 0 }
            | if request.is_fenced() { IBV_SEND_FENCE } else { 0 }
            | if may_inline { IBV_SEND_INLINE } else { 0 },
        imm_data: immediate.unwrap_or(0).to_be(),
        wr: target,
        _xrc: 0,
        bind_mw: Binding::new_zeroed(),
    });
    if !(is_write || (request.kind == RequestKind::Send && request.destination.is_none())) {
        amend(work, request);
    }
    work
}

/// Adds what reads, atomic operations and datagrams need to the work request of a send.
#[inline(never)]
fn amend(work: &mut ibv_send_wr, request: &Request) {
    let Request {
        remote_address: remote_addr,
        remote_key: rkey,
        operands: [compare_add, swap],
        ..
    } = *request;
    if let Some(handle) = &request.destination {
        let (to, ah) = (handle.address(), handle.raw::<AddressHandle>().raw.as_ptr());
        work.wr.ud = DatagramTarget { ah, remote_qpn: to.number, remote_qkey: to.q_key };
    } else if request.kind.is_atomic() {
        work.wr.atomic = AtomicTarget { remote_addr, compare_add, swap, rkey };
    }
    work.opcode = match request.kind {
        RequestKind::Read => IBV_WR_RDMA_READ,
        RequestKind::FetchAdd => IBV_WR_ATOMIC_FETCH_AND_ADD,
        RequestKind::CompareSwap => IBV_WR_ATOMIC_CMP_AND_SWP,
        _ => return,
    };
    work.send_flags &= !IBV_SEND_INLINE;
}

/// Turns `work` into a binding or an invalidation, if `request` is for a memory window. Such a
/// request has no segment, so it is always posted as a batch.
///
/// # Safety
///
/// The window that the request names must be alive.
#[inline(always)]
unsafe fn with_window(request: &Request, work: ibv_send_wr) -> ibv_send_wr {
    // SAFETY: a request for a window has the address of its binding as the first operand.
    let binding =
        || unsafe { *ptr::with_exposed_provenance::<Binding>(request.operands[0] as usize) };
    match request.kind {
        RequestKind::BindWindow => {
            ibv_send_wr { opcode: IBV_WR_BIND_MW, bind_mw: binding(), ..work }
        }
        // The key to invalidate shares its field with the immediate data, in the host's byte order.
        RequestKind::InvalidateWindow => {
            ibv_send_wr { opcode: IBV_WR_LOCAL_INV, imm_data: binding().rkey, ..work }
        }
        _ => work,
    }
}

impl QueuePair {
    #[inline(always)]
    fn fits_inline(&self, buffer: &Buffer) -> bool {
        buffer.len() <= self.max_inline && buffer.is_on_host()
    }

    /// Builds the work request and the list of a request with any number of segments. The list is
    /// never empty.
    ///
    /// # Safety
    ///
    /// A window that the request names must be alive.
    #[inline(never)]
    unsafe fn describe_any(
        &self,
        request: &Request,
        id: WorkId,
        followers: usize,
    ) -> (ibv_send_wr, Segments) {
        let mut segments: Segments =
            request.buffers.iter().filter_map(|buffer| segment_of(buffer, false)).collect();
        let is_on_host = request.buffers.iter().all(Buffer::is_on_host);
        let inline = (1..=self.max_inline).contains(&request.buffers.total_len()) && is_on_host;
        let num_sge = segments.len() as c_int;
        if segments.is_empty() {
            segments.push(NO_SEGMENT);
        }
        let mut place = MaybeUninit::uninit();
        let work =
            ibv_send_wr { num_sge, ..*describe(&mut place, request, (id, followers), inline) };
        // SAFETY: the caller's promise.
        (unsafe { with_window(request, work) }, segments)
    }

    /// # Safety
    ///
    /// As for [`post_send`](api::QueuePair::post_send).
    #[inline(never)]
    unsafe fn post_batch(
        &self,
        requests: NonNull<[Request]>,
        id: WorkId,
    ) -> Result<Posted, PostError> {
        let (mut chain, mut segments) = CHAIN.try_with(Cell::take).unwrap_or_default();
        // SAFETY: the requests are valid, and this reference is last used before they are posted.
        let batch = unsafe { requests.as_ref() };
        chain.reserve(batch.len());
        segments.reserve(batch.len() * MAX_SEGMENTS);
        let (first, mut list) = (chain.as_mut_ptr(), segments.as_mut_ptr());
        // SAFETY: both vectors stay empty. Their spare capacity has room for a work request and
        // `MAX_SEGMENTS` segments for each request, and is written before it is read. A batch is
        // never empty. The caller answers for the requests, and for the memory that they name.
        let posted = unsafe {
            for (index, request) in batch.iter().enumerate() {
                let (work, followers) = (first.add(index), batch.len() - 1 - index);
                let mut count = 1;
                if let Some(buffer) = request.buffers.single()
                    && let Some(segment) = segment_of(buffer, false)
                {
                    describe(&mut *work.cast(), request, (id, followers), self.fits_inline(buffer));
                    list.write(segment);
                } else {
                    let (described, parts) = self.describe_any(request, id, followers);
                    work.write(described);
                    count = parts.len();
                    list.copy_from_nonoverlapping(parts.as_ptr(), count);
                }
                ((*work).next, (*work).sg_list) = (work.add(1), list);
                list = list.add(count);
            }
            (*first.add(batch.len() - 1)).next = ptr::null_mut();
            self.post_chain(first)
        };
        let _ = CHAIN.try_with(|cell| cell.set((chain, segments)));
        posted
    }

    /// Posts a chain of requests. If the device refuses one, this tries again from there, for as
    /// long as each attempt gets further.
    ///
    /// # Safety
    ///
    /// The chain must be valid for the call, and its memory lent as for
    /// [`post_send`](api::QueuePair::post_send).
    #[inline(always)]
    unsafe fn post_chain(&self, first: *mut ibv_send_wr) -> Result<Posted, PostError> {
        let mut next = first;
        loop {
            let mut refused = ptr::null_mut();
            // SAFETY: the queue pair is live, and `next` is the caller's chain or a tail of it.
            let code = unsafe { (self.post_send)(self.raw.as_ptr(), next, &mut refused) };
            if code == 0 {
                return Ok(Posted::Now);
            }
            // Soft-RoCE leaves `refused` null when it has queued them all and only its doorbell
            // failed.
            if refused == next || refused.is_null() {
                return Err(self.refusal("a request", code, refused != first));
            }
            next = refused;
        }
    }

    #[cold]
    pub(super) fn refusal(&self, what: &str, code: c_int, partly: bool) -> PostError {
        let (number, name) = (self.number(), &self.device().name);
        let cause = status(code).expect_err("the code is not zero");
        let error = Error::os(format_args!("post {what} on queue pair {number} of {name}"), cause);
        PostError { error, partly }
    }
}

impl api::QueuePair for QueuePair {
    #[inline(always)]
    unsafe fn post_send(
        &self,
        requests: NonNull<[Request]>,
        id: WorkId,
    ) -> Result<Posted, PostError> {
        // SAFETY: the requests are valid, and this reference is last used before they are posted.
        if let [request] = unsafe { requests.as_ref() }
            && let Some(buffer) = request.buffers.single()
            && let Some(mut segment) = segment_of(buffer, false)
        {
            let mut place = MaybeUninit::uninit();
            let work = describe(&mut place, request, (id, 0), self.fits_inline(buffer));
            work.sg_list = &mut segment;
            // SAFETY: the chain is one request on this stack, and the caller answers for its memory.
            return unsafe { self.post_chain(work) };
        }
        // SAFETY: the caller's promise is passed on.
        unsafe { self.post_batch(requests, id) }
    }

    fn number(&self) -> u32 {
        self.number
    }
}
