//! Events, and subscriptions to them.

use std::collections::HashSet;

use rdma_core::{Gid, Lid};

use super::TrapNumber;
use super::field::{Bits, Decode, Encode};
use crate::message::{Method, Request};

attribute! {
    /// An event that the subnet administrator reports (13.4.8.2).
    Notice, id 0x02, 80 bytes, {
        /// Whether the specification defines the event, and not a vendor.
        is_generic: bool = 0, 1;
        /// 0 fatal, 1 urgent, 2 security, 3 subnet management, 4 informational.
        severity: u8 = 0 + 1, 7;
        /// 1 adapter, 2 switch, 3 router, 4 class manager; in a vendor's event, its OUI.
        producer: u32 = 1, 24;
        /// What happened; in a vendor's event, its device id.
        trap: TrapNumber = 4, 16;
        /// The LID of the port that raised the event.
        issuer_lid: Lid = 6, 16;
        /// The GID of the port that raised the event.
        issuer_gid: Gid = 64, 128;
    }
}

impl Notice {
    /// The 54 bytes whose meaning depends on the trap.
    pub fn details(&self) -> &[u8] {
        &self.0[10..64]
    }

    /// The port or multicast group that came or went, for traps 64 to 67.
    pub fn subject_gid(&self) -> Option<Gid> {
        matches!(self.generic_trap()?, 64..=67).then(|| Gid::decode(self.details(), bits!(6, 128)))
    }

    /// The switch or port that the event is about, for traps 128 to 131, 144 and 145.
    pub fn subject_lid(&self) -> Option<Lid> {
        let bits = match self.generic_trap()? {
            128 => bits!(0, 16),
            129..=131 | 144 | 145 => bits!(2, 16),
            _ => return None,
        };
        Some(Lid::decode(self.details(), bits))
    }

    fn generic_trap(&self) -> Option<u16> {
        self.is_generic().then(|| self.trap().code())
    }
}

/// Which generic notices a subscription asks for (13.4.8.3).
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct InformInfo {
    trap: TrapNumber,
    gid: Gid,
}

impl InformInfo {
    const ID: u16 = 0x03;
    /// How long the subnet administrator waits for an acknowledgement: about 2 s.
    const RESPONSE_TIME: u128 = 19;

    /// Every trap, about every port.
    pub fn all() -> Self {
        Self::trap(TrapNumber::from_code(u16::MAX))
    }

    /// One trap, about every port.
    pub fn trap(trap: TrapNumber) -> Self {
        Self { trap, gid: Gid::default() }
    }

    /// Narrows this to the events about one port or multicast group.
    #[must_use]
    pub fn about(self, gid: Gid) -> Self {
        Self { gid, ..self }
    }

    /// The smallest set of traps to register, so that each notice that these interests want is
    /// reported once.
    pub(crate) fn covering(interests: impl Iterator<Item = Self>) -> HashSet<TrapNumber> {
        let traps: HashSet<_> = interests.map(|interest| interest.trap).collect();
        if traps.contains(&Self::all().trap) { [Self::all().trap].into() } else { traps }
    }

    /// Builds the Set that subscribes to `trap`, or unsubscribes. It names no GID, because OpenSM
    /// compares that with a notice's issuer and never with its subject; `matches` filters instead.
    pub(crate) fn request(trap: TrapNumber, subscribe: bool, sm_key: u64) -> Request {
        let mut data = [0; 36];
        let any = |bits: Bits| (bits, bits.max());
        let fields = [
            any(bits!(16, 16)), // LID
            (bits!(22, 8), 1),  // generic
            (bits!(23, 8), subscribe.encode()),
            any(bits!(24, 16)), // severity
            (bits!(26, 16), trap.encode()),
            (bits!(28, 24), 1), // the queue pair, which unsubscribing must name
            (bits!(31 + 3, 5), Self::RESPONSE_TIME),
            any(bits!(33, 24)), // producer
        ];
        for (bits, value) in fields {
            bits.write(&mut data, value);
        }
        Request::sa(Method::SET, Self::ID, sm_key, 0, &data)
    }

    /// Whether a notice is one that this asked for. The port may have other subscriptions, such as
    /// those that a dead process left behind.
    pub(crate) fn matches(&self, notice: &Notice) -> bool {
        let subject = notice.subject_gid().unwrap_or_else(|| notice.issuer_gid());
        notice.is_generic()
            && [Self::all().trap, notice.trap()].contains(&self.trap)
            && [Gid::default(), subject].contains(&self.gid)
    }
}
