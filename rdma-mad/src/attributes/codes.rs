//! Numbers with a meaning. Each is a newtype, since the specification keeps adding values.

use std::fmt;
use std::time::Duration;

use super::field::{BELOW_SELECTOR, Bits, Decode, Encode, Value, number, scalar, word};

macro_rules! code {
    ($(#[$doc:meta])* $name:ident($repr:ty)) => {
        $(#[$doc])*
        #[derive(Clone, Copy, PartialEq, Eq, Hash)]
        pub struct $name($repr);

        impl $name {
            /// The value that has this code on the wire.
            pub const fn from_code(code: $repr) -> Self {
                Self(code)
            }

            /// The number on the wire.
            pub const fn code(self) -> $repr {
                self.0
            }
        }

        impl fmt::Debug for $name {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                write!(f, concat!(stringify!($name), "({})"), self)
            }
        }
    };
    (
        $(#[$doc:meta])* $name:ident($repr:ty)
        {$($(#[$constant_doc:meta])* $constant:ident = $code:literal, $text:literal;)*}
    ) => {
        code!($(#[$doc])* $name($repr));
        scalar!($name, |bits| Self(bits as $repr), |value| value.0.into(), word);

        impl $name {$(
            $(#[$constant_doc])*
            #[doc = concat!("Displays as `", $text, "`.")]
            pub const $constant: Self = Self($code);
        )*}

        /// A value with no name displays as its number.
        impl fmt::Display for $name {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                match self.0 {
                    $($code => f.pad($text),)*
                    other => other.fmt(f),
                }
            }
        }
    };
}

code! {
    /// What a node is.
    NodeType(u8) {
        /// A host's adapter.
        CHANNEL_ADAPTER = 1, "ca";
        SWITCH = 2, "switch";
        ROUTER = 3, "router";
    }
}

code! {
    /// What a port's physical layer is doing.
    PhysicalState(u8) {
        SLEEP = 1, "sleep";
        /// Looking for a peer.
        POLLING = 2, "polling";
        DISABLED = 3, "disabled";
        TRAINING = 4, "training";
        LINK_UP = 5, "link-up";
        ERROR_RECOVERY = 6, "error-recovery";
        TEST = 7, "test";
    }
}

code! {
    /// The number of lanes that a link uses.
    LinkWidth(u8) {
        X1 = 1, "1x";
        X4 = 2, "4x";
        X8 = 4, "8x";
        X12 = 8, "12x";
        X2 = 16, "2x";
    }
}

code! {
    /// The speed of each of a link's lanes: an extended speed's code times 16, or a basic one's.
    /// FDR10 and XDR are reported in other fields, so their codes are this crate's own.
    LinkSpeed(u8) {
        SDR = 0x01, "SDR";
        DDR = 0x02, "DDR";
        QDR = 0x04, "QDR";
        /// PortInfo reports this as QDR; see [`Port::speed`](crate::discovery::Port::speed).
        FDR10 = 0x08, "FDR10";
        FDR = 0x10, "FDR";
        EDR = 0x20, "EDR";
        HDR = 0x40, "HDR";
        NDR = 0x80, "NDR";
        XDR = 0x81, "XDR";
    }
}

code! {
    /// What a subnet manager is doing (14.4.1).
    SmState(u8) {
        NOT_ACTIVE = 0, "not-active";
        /// Looking for other managers, to decide which is to be the master.
        DISCOVERING = 1, "discovering";
        /// Ready to take over from the master.
        STANDBY = 2, "standby";
        MASTER = 3, "master";
    }
}

code! {
    /// What a notice reports (14.2.5.1).
    TrapNumber(u16) {
        /// A port can now be reached.
        IN_SERVICE = 64, "in-service";
        /// A port can no longer be reached.
        OUT_OF_SERVICE = 65, "out-of-service";
        GROUP_CREATED = 66, "group-created";
        GROUP_DELETED = 67, "group-deleted";
        /// One of a switch's links went up or down.
        LINK_STATE_CHANGED = 128, "link-state-changed";
        LINK_INTEGRITY = 129, "link-integrity";
        BUFFER_OVERRUN = 130, "buffer-overrun";
        FLOW_CONTROL_WATCHDOG = 131, "flow-control-watchdog";
        /// A port's capabilities or its node's description changed.
        LOCAL_CHANGE = 144, "local-change";
        SYSTEM_IMAGE_CHANGED = 145, "system-image-changed";
        BAD_M_KEY = 256, "bad-m-key";
        BAD_P_KEY = 257, "bad-p-key";
        BAD_Q_KEY = 258, "bad-q-key";
    }
}

code! {
    /// The signalling rate of a path or a multicast group.
    Rate(u8)
}
scalar!(Rate, |bits| Self(bits as u8 & BELOW_SELECTOR), |rate| rate.0.into(), word);

impl Rate {
    const FIRST_CODE: u8 = 2;
    /// The rates in the order of their codes, which is historical and not by speed.
    const GIGABITS: [f32; 23] = [
        2.5, 10., 30., 5., 20., 40., 60., 80., 120., 14., 56., 112., 168., 25., 100., 200., 300.,
        28., 50., 400., 600., 800., 1200.,
    ];

    /// The rate of exactly so many gigabits per second, if InfiniBand has one.
    pub fn from_gigabits(gigabits: f32) -> Option<Self> {
        let mut known = (Self::FIRST_CODE..).zip(Self::GIGABITS);
        known.find(|&(_, rate)| rate == gigabits).map(|(code, _)| Self(code))
    }

    /// Gigabits per second, if the code is a known one.
    pub fn gigabits(self) -> Option<f32> {
        Self::GIGABITS.get(usize::from(self.0.checked_sub(Self::FIRST_CODE)?)).copied()
    }
}

impl fmt::Display for Rate {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.gigabits() {
            Some(gigabits) => f.pad(&format!("{gigabits} Gb/s")),
            None => f.pad(&format!("code {}", self.0)),
        }
    }
}

code! {
    /// The longest that a packet may spend in the fabric: 4.096 µs times 2 to the power of the code.
    PacketLifetime(u8)
}
scalar!(
    PacketLifetime,
    |bits| Self(bits as u8 & BELOW_SELECTOR),
    |lifetime| lifetime.0.into(),
    |lifetime| number(lifetime.0)
);

impl PacketLifetime {
    /// The lifetime as a duration.
    pub fn duration(self) -> Duration {
        Duration::from_nanos_u128(4096 << self.0.min(BELOW_SELECTOR))
    }
}

impl fmt::Display for PacketLifetime {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Debug::fmt(&self.duration(), f)
    }
}

bitflags::bitflags! {
    /// The ways in which a port belongs to a multicast group.
    #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
    pub struct JoinState: u8 {
        /// Sends and receives, and keeps the group alive.
        const FULL_MEMBER = 1;
        /// Sends and receives.
        const NON_MEMBER = 2;
        /// Only sends.
        const SEND_ONLY_NON_MEMBER = 4;
        /// Only sends, and keeps the group alive.
        const SEND_ONLY_FULL_MEMBER = 8;
    }
}
scalar!(
    JoinState,
    |bits| Self::from_bits_retain(bits as u8),
    |state| state.bits().into(),
    |state| number(state.bits())
);

/// How a query constrains an MTU, a rate or a packet lifetime. The subnet administrator ignores
/// such a value unless a selector comes with it, so the two are set together.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Select<T> {
    /// Strictly more than this.
    GreaterThan(T),
    /// Strictly less than this.
    LessThan(T),
    /// Just this.
    Exactly(T),
    /// The largest MTU or rate, or the shortest lifetime, that there is.
    Best,
}

impl<T: Encode> Encode for Select<T> {
    fn encode(&self) -> u128 {
        let (selector, value) = match self {
            Self::GreaterThan(value) => (0, value.encode()),
            Self::LessThan(value) => (1, value.encode()),
            Self::Exactly(value) => (2, value.encode()),
            Self::Best => (3, 0),
        };
        // A value that would spill into the selector must fail the setter's range check.
        if value > BELOW_SELECTOR.into() { u128::MAX } else { selector << 6 | value }
    }
}
