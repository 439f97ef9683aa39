//! What a device says about a finished request, small enough to travel through a slot.

use zerocopy::{FromBytes, FromZeros, IntoBytes};

use super::Status;
use crate::work::{Fields, VlanTag};

#[derive(Clone, Copy, Debug, PartialEq, Eq, FromBytes, IntoBytes)]
#[repr(C)]
pub(crate) struct Report {
    status: u8,
    flags: u8,
    /// After a failure, this is how many requests follow in the batch. After a success it is the
    /// VLAN tag if there is one, or else the sender's LID or UDP port.
    detail: u16,
    /// How many bytes a receive took.
    pub len: u32,
    immediate: u32,
    /// A queue pair's number in the low 24 bits, and a datagram's service level above them.
    origin: u32,
    ticks: u64,
    wall_clock: u64,
}

/// Where a datagram came from, beyond what its global route header says.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Sender {
    pub number: u32,
    /// The LID on an adapter, and the UDP port on the embedded provider.
    pub link: u16,
    pub service_level: u8,
    pub has_route_header: bool,
}

// The lowest three flags are those of `Fields`.
const IMMEDIATE: u8 = 1 << 3;
const REMOTE_WRITE: u8 = 1 << 4;
const ROUTE_HEADER: u8 = 1 << 5;

impl Report {
    #[inline]
    pub fn new(status: Status) -> Self {
        Self { status: status.code(), ..Self::new_zeroed() }
    }

    /// A receive that took `len` bytes on the queue pair called `number`.
    #[inline]
    pub fn received(number: u32, len: u32, immediate: Option<u32>, remote_write: bool) -> Self {
        let flags =
            immediate.map_or(0, |_| IMMEDIATE) | if remote_write { REMOTE_WRITE } else { 0 };
        Self { flags, len, immediate: immediate.unwrap_or(0), origin: number, ..Self::new_zeroed() }
    }

    pub fn set_sender(&mut self, sender: Sender) {
        self.flags |= if sender.has_route_header { ROUTE_HEADER } else { 0 };
        self.origin = sender.number | u32::from(sender.service_level) << 24;
        self.detail = sender.link;
    }

    pub fn set_cvlan(&mut self, tag: VlanTag) {
        self.flags |= Fields::CVLAN.bits();
        self.detail = tag.tci();
    }

    pub fn set_ticks(&mut self, ticks: u64) {
        self.flags |= Fields::TIMESTAMP.bits();
        self.ticks = ticks;
    }

    pub fn set_wall_clock(&mut self, nanoseconds: u64) {
        self.flags |= Fields::WALL_CLOCK.bits();
        self.wall_clock = nanoseconds;
    }

    /// Hides the optional fields other than `fields`.
    #[inline]
    pub fn keep_only(&mut self, fields: Fields) {
        self.flags &= !fields.complement().bits();
    }

    pub fn set_followers(&mut self, followers: u16) {
        self.detail = followers;
    }

    #[inline]
    pub fn status(&self) -> Status {
        Status::new(self.status)
    }

    /// Whether the report of a successful send has any optional field.
    #[inline]
    pub fn has_fields(&self) -> bool {
        self.flags != 0
    }

    pub fn followers(&self) -> u16 {
        self.detail
    }

    #[inline]
    pub fn immediate(&self) -> Option<u32> {
        (self.flags & IMMEDIATE != 0).then_some(self.immediate)
    }

    #[inline]
    pub fn is_remote_write(&self) -> bool {
        self.flags & REMOTE_WRITE != 0
    }

    pub fn number(&self) -> u32 {
        self.origin & 0xff_ffff
    }

    pub fn sender(&self) -> Sender {
        Sender {
            number: self.number(),
            link: self.detail,
            service_level: (self.origin >> 24) as u8,
            has_route_header: self.flags & ROUTE_HEADER != 0,
        }
    }

    pub fn cvlan(&self) -> Option<VlanTag> {
        self.has(Fields::CVLAN).then_some(VlanTag::from_tci(self.detail))
    }

    pub fn ticks(&self) -> Option<u64> {
        self.has(Fields::TIMESTAMP).then_some(self.ticks)
    }

    pub fn wall_clock(&self) -> Option<u64> {
        self.has(Fields::WALL_CLOCK).then_some(self.wall_clock)
    }

    fn has(&self, field: Fields) -> bool {
        self.flags & field.bits() != 0
    }

    /// Turns the report into words for a slot. The first word of a failure is never zero.
    #[inline]
    pub fn pack(self) -> [u64; 4] {
        zerocopy::transmute!(self)
    }

    #[inline]
    pub fn unpack(words: [u64; 4]) -> Self {
        zerocopy::transmute!(words)
    }
}
