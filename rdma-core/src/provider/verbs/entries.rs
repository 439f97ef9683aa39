//! Reads completions, from a plain queue or from an extended one.

#![allow(unsafe_code)]

use std::io;
use std::mem::MaybeUninit;

use super::abi::*;
use crate::provider::api::POLL_BATCH;
use crate::work::{Fields, RawCompletion, Report, Sender, Status, VlanTag, WorkId};

/// This bit is set in the id of a datagram's receive, since only those completions name a sender.
/// It is the top bit of the count of followers, which no batch is long enough to reach.
pub(super) const FROM_DATAGRAM: u64 = 1 << 15;

/// How often a poll is repeated after `EBUSY`, which a driver returns while its wall clock is being
/// adjusted.
const BUSY_TRIES: usize = 1000;

/// One completion in a queue's own format. Which fields are valid depends on the status and the
/// opcode, and `translate` reads no others.
trait Entry {
    fn id(&self) -> u64;
    fn status(&self) -> u32;
    fn opcode(&self) -> u32;
    fn flags(&self) -> u32;
    fn len(&self) -> u32;
    fn immediate(&self) -> u32;
    fn number(&self) -> u32;
    /// An extended queue promises only the id and the status of a failure.
    fn number_after_failure(&self) -> u32 {
        0
    }
    /// The queue pair, the LID and the service level.
    fn sender(&self) -> (u32, u16, u8);
    fn add_fields(&self, _report: &mut Report, _is_receive: bool) {}
}

#[inline(always)]
fn translate(entry: &impl Entry) -> RawCompletion {
    let id = WorkId(entry.id() & !FROM_DATAGRAM);
    let status = Status::new(entry.status().try_into().unwrap_or(u8::MAX));
    let mut report = Report::new(status);
    if status != Status::SUCCESS {
        return RawCompletion {
            number: entry.number_after_failure(),
            ..RawCompletion::new(id, report)
        };
    }
    let number = entry.number();
    let opcode = entry.opcode();
    let is_receive = opcode & IBV_WC_RECV != 0;
    if is_receive {
        let flags = entry.flags();
        let immediate = (flags & IBV_WC_WITH_IMM != 0).then(|| u32::from_be(entry.immediate()));
        let remote_write = opcode == IBV_WC_RECV_RDMA_WITH_IMM;
        report = Report::received(number, entry.len(), immediate, remote_write);
        if entry.id() & FROM_DATAGRAM != 0 {
            let (number, link, service_level) = entry.sender();
            let has_route_header = flags & IBV_WC_GRH != 0;
            report.set_sender(Sender { number, link, service_level, has_route_header });
        }
    }
    // A datagram has no VLAN tag, and its report keeps the sender's LID in the tag's field.
    entry.add_fields(&mut report, is_receive && entry.id() & FROM_DATAGRAM == 0);
    RawCompletion { number, ..RawCompletion::new(id, report) }
}

/// An entry that `ibv_poll_cq` has filled in, as far as it is valid.
struct Plain(*const ibv_wc);

macro_rules! plain_fields {
    ($($method:ident -> $type:ty = $($field:ident),+;)*) => {$(
        #[inline]
        #[allow(unused_parens)]
        fn $method(&self) -> $type {
            // SAFETY: the entry is live, and the provider has set a field that is valid.
            unsafe { ($((*self.0).$field),+) }
        }
    )*};
}

impl Entry for Plain {
    plain_fields! {
        id -> u64 = wr_id;
        status -> u32 = status;
        opcode -> u32 = opcode;
        flags -> u32 = wc_flags;
        len -> u32 = byte_len;
        immediate -> u32 = imm_data;
        number -> u32 = qp_num;
        number_after_failure -> u32 = qp_num;
        sender -> (u32, u16, u8) = src_qp, slid, sl;
    }
}

/// # Safety
///
/// The queue must be live, and `poll` its context's.
#[inline(always)]
pub(super) unsafe fn poll_plain(
    queue: *mut ibv_cq,
    poll: PollCq,
    mut each: impl FnMut(RawCompletion),
) -> io::Result<usize> {
    let mut entries = MaybeUninit::<[ibv_wc; POLL_BATCH]>::uninit();
    let entries = entries.as_mut_ptr().cast::<ibv_wc>();
    // SAFETY: the caller's promise, and there is room for as many entries as the call is told.
    let count = unsafe { poll(queue, POLL_BATCH as i32, entries) };
    let count = usize::try_from(count).map_err(|_| io::Error::other(format!("status {count}")))?;
    let count = count.min(POLL_BATCH);
    for index in 0..count {
        each(translate(&Plain(entries.wrapping_add(index))));
    }
    Ok(count)
}

/// A live extended queue between `start_poll` and `end_poll`, and the fields that it was made with.
struct Extended(*mut ibv_cq_ex, Fields);

/// Calls a reader, unless it is null.
macro_rules! read {
    ($entry:expr, $reader:ident) => {
        // SAFETY: the queue is live, and has a current entry.
        unsafe { (*$entry.0).$reader.map(|reader| reader($entry.0)) }
    };
}

impl Entry for Extended {
    fn id(&self) -> u64 {
        // SAFETY: the queue is live, and has a current entry.
        unsafe { (*self.0).wr_id }
    }

    fn status(&self) -> u32 {
        // SAFETY: as above.
        unsafe { (*self.0).status }
    }

    fn opcode(&self) -> u32 {
        read!(self, read_opcode).unwrap_or(0)
    }

    fn flags(&self) -> u32 {
        read!(self, read_wc_flags).unwrap_or(0)
    }

    fn len(&self) -> u32 {
        read!(self, read_byte_len).unwrap_or(0)
    }

    fn immediate(&self) -> u32 {
        read!(self, read_imm_data).unwrap_or(0)
    }

    fn number(&self) -> u32 {
        read!(self, read_qp_num).unwrap_or(0)
    }

    fn sender(&self) -> (u32, u16, u8) {
        let (lid, level) = (read!(self, read_slid).unwrap_or(0), read!(self, read_sl).unwrap_or(0));
        (read!(self, read_src_qp).unwrap_or(0), lid as u16, level)
    }

    fn add_fields(&self, report: &mut Report, may_have_tag: bool) {
        if may_have_tag
            && self.1.contains(Fields::CVLAN)
            && let Some(tci @ 1..) = read!(self, read_cvlan)
        {
            report.set_cvlan(VlanTag::from_tci(tci));
        }
        if self.1.contains(Fields::TIMESTAMP) {
            read!(self, read_completion_ts).inspect(|&ticks| report.set_ticks(ticks));
        }
        if self.1.contains(Fields::WALL_CLOCK) {
            read!(self, read_completion_wallclock_ns).inspect(|&time| report.set_wall_clock(time));
        }
    }
}

/// Copies entries out before handing any on, since the queue's spinlock is held meanwhile.
///
/// # Safety
///
/// The queue must be live, and one thread must poll it at a time.
pub(super) unsafe fn poll_extended(
    queue: *mut ibv_cq_ex,
    fields: Fields,
    each: impl FnMut(RawCompletion),
) -> io::Result<usize> {
    // SAFETY: the queue is live, and its functions do not change.
    let (Some(start), Some(next), Some(end)) =
        (unsafe { ((*queue).start_poll, (*queue).next_poll, (*queue).end_poll) })
    else {
        return Err(io::ErrorKind::Unsupported.into());
    };
    let mut batch = arrayvec::ArrayVec::<_, POLL_BATCH>::new();
    let mut code = libc::EBUSY;
    for _ in 0..BUSY_TRIES {
        if code != libc::EBUSY || batch.is_full() {
            break;
        }
        // SAFETY: entries are read only after a call has made one current, and the poll is ended
        // exactly if it started.
        unsafe {
            code = start(queue, &mut ibv_poll_cq_attr { comp_mask: 0 });
            let started = code == 0;
            while code == 0 {
                batch.push(translate(&Extended(queue, fields)));
                code = if batch.is_full() { libc::ENOENT } else { next(queue) };
            }
            if started {
                end(queue);
            }
        }
        if code == libc::EBUSY {
            std::thread::yield_now();
        }
    }
    let count = batch.into_iter().map(each).count();
    if code == libc::ENOENT { Ok(count) } else { Err(io::Error::from_raw_os_error(code.abs())) }
}

/// The optional fields whose readers an extended queue has.
///
/// # Safety
///
/// The queue must be live.
pub(super) unsafe fn readable_fields(queue: *mut ibv_cq_ex) -> Fields {
    let mut fields = Fields::empty();
    // SAFETY: the caller's promise.
    unsafe {
        fields.set(Fields::CVLAN, (*queue).read_cvlan.is_some());
        fields.set(Fields::TIMESTAMP, (*queue).read_completion_ts.is_some());
        fields.set(Fields::WALL_CLOCK, (*queue).read_completion_wallclock_ns.is_some());
    }
    fields
}
