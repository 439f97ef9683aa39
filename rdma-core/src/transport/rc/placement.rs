//! Carries out a peer's requests on local memory. The responder passes each packet here exactly
//! once and in order, so nothing here knows of sequence numbers or acknowledgements.

use super::fault::Fault;
use super::settings::PairSettings;
use crate::buffer::{Access, MAX_LEN};
use crate::transport::output::Output;
use crate::transport::receive_queue::ReceiveQueue;
use crate::transport::regions::RemoteRange;
use crate::wire::roce::{AtomicEth, Nak, Operation, Position};
use crate::work::{RawCompletion, Reason, Report, Status};

pub(super) const ACCESS_REFUSED: Fault = Fault::flush(Reason::AccessRefused);

/// What a packet achieved.
pub(super) enum Placed {
    /// More packets of the message follow.
    Partial,
    /// A WRITE without immediate data has finished.
    Written,
    /// A message has finished, and has completed a receive.
    Received,
    /// The peer may read this range, which is copied as the response is sent.
    Read(RemoteRange),
    /// An atomic operation found this value.
    Atomic(u64),
}

/// Why a packet was not carried out.
pub(super) enum Refusal {
    /// No receive is posted, so the requester has to try again.
    NotReady,
    /// The requester gets this NAK, and the queue pair fails.
    Fatal(Nak, Fault),
}

const INVALID: Refusal = Refusal::Fatal(Nak::INVALID_REQUEST, Fault::flush(Reason::Unstated));
const NO_ACCESS: Refusal = Refusal::Fatal(Nak::ACCESS, ACCESS_REFUSED);
const TOO_LONG: Refusal =
    Refusal::Fatal(Nak::INVALID_REQUEST, Fault::of_receive(Status::LOCAL_LENGTH_ERROR));

/// A message whose first packet has arrived and whose last has not.
#[derive(Clone, Copy)]
enum Unfinished {
    Send { filled: usize },
    Write { rest: RemoteRange, len: u32 },
}

pub(super) struct Placement {
    pub receives: ReceiveQueue,
    unfinished: Option<Unfinished>,
}

impl Placement {
    pub fn new(settings: &PairSettings) -> Self {
        // With a shared receive queue, this one holds only the receive that is being filled.
        let receives =
            ReceiveQueue::new(settings.local.receive_depth.max(1), settings.local.max_segments);
        Self { receives, unfinished: None }
    }

    #[inline]
    pub fn place(
        &mut self,
        settings: &PairSettings,
        operation: &Operation,
        payload: &[u8],
        output: &mut Output,
    ) -> Result<Placed, Refusal> {
        // Every packet but a message's last is exactly one MTU long.
        let is_right_length =
            |last| if last { payload.len() <= settings.mtu } else { payload.len() == settings.mtu };
        let report = match (*operation, self.unfinished) {
            (Operation::Send { position: Position { first, last }, immediate }, unfinished)
                if is_right_length(last) =>
            {
                let offset = match (first, unfinished) {
                    (true, None) => 0,
                    (false, Some(Unfinished::Send { filled })) => filled,
                    _ => return Err(INVALID),
                };
                self.find_receive(settings)?;
                let filled = offset + payload.len();
                if filled > MAX_LEN || !self.receives.fill(offset, payload) {
                    return Err(TOO_LONG);
                }
                self.unfinished = (!last).then_some(Unfinished::Send { filled });
                if !last {
                    return Ok(Placed::Partial);
                }
                Report::received(settings.local.number, filled as u32, immediate, false)
            }
            (Operation::Write { target, last, immediate }, unfinished) if is_right_length(last) => {
                let (mut rest, len) = match (target, unfinished) {
                    (Some(target), None) => (target.into(), target.len.get()),
                    (None, Some(Unfinished::Write { rest, len })) => (rest, len),
                    _ => return Err(INVALID),
                };
                if immediate.is_some() {
                    self.find_receive(settings)?;
                }
                write(settings, &mut rest, payload, last)?;
                self.unfinished = (!last).then_some(Unfinished::Write { rest, len });
                if immediate.is_none() {
                    return Ok(if last { Placed::Written } else { Placed::Partial });
                }
                Report::received(settings.local.number, len, immediate, true)
            }
            (Operation::Read(source), None) if source.len.get() as usize <= MAX_LEN => {
                settings
                    .local
                    .keys
                    .with_range(source.into(), Access::READ, |_| ())
                    .ok_or(NO_ACCESS)?;
                return Ok(Placed::Read(source.into()));
            }
            (Operation::Atomic { swaps, operands }, None) => {
                return atomic(settings, swaps, operands).map(Placed::Atomic);
            }
            _ => return Err(INVALID),
        };
        if let Some(id) = self.receives.pop() {
            output.completions.push(RawCompletion::new(id, report));
        }
        Ok(Placed::Received)
    }

    #[inline]
    fn find_receive(&mut self, settings: &PairSettings) -> Result<(), Refusal> {
        if self.receives.is_empty()
            && let Some(shared) = &settings.local.shared_receives
        {
            shared.move_oldest_to(&mut self.receives);
        }
        if self.receives.is_empty() { Err(Refusal::NotReady) } else { Ok(()) }
    }
}

/// Writes one packet to the start of `rest`, and removes that part from it. All of `rest` is
/// checked first, so that a WRITE which runs out of bounds changes nothing.
#[inline]
fn write(
    settings: &PairSettings,
    rest: &mut RemoteRange,
    payload: &[u8],
    last: bool,
) -> Result<(), Refusal> {
    let len = payload.len() as u32;
    if len > rest.len || last != (len == rest.len) {
        return Err(INVALID);
    }
    let written =
        settings.local.keys.with_range(*rest, Access::WRITE, |memory| memory.write_packet(payload));
    written.ok_or(NO_ACCESS)?;
    rest.split_off_front(len);
    Ok(())
}

/// Carries out an atomic operation, and returns what its word held.
fn atomic(settings: &PairSettings, swaps: bool, operands: AtomicEth) -> Result<u64, Refusal> {
    let AtomicEth { address, key, swap_or_add, compare } = operands;
    if !address.get().is_multiple_of(8) {
        return Err(INVALID);
    }
    let update = |old: u64| match swaps {
        false => old.wrapping_add(swap_or_add.get()),
        true if old == compare.get() => swap_or_add.get(),
        true => old,
    };
    settings.local.keys.update_word(key.get(), address.get(), update).ok_or(NO_ACCESS)
}
