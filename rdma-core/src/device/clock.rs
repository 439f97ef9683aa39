//! A device's clock, and the times that it gives.

use std::time::Duration;

use crate::device::Device;
use crate::error::Result;
use crate::work::Timestamp;

/// The counter that stamps a device's completions. The embedded device's is the system's
/// real-time clock, in nanoseconds, and moves when that is set.
#[derive(Clone, Debug)]
pub struct Clock {
    device: Device,
    kilohertz: u64,
    mask: u64,
}

impl Clock {
    pub(super) fn new(device: &Device, (kilohertz, mask): (u64, u64)) -> Option<Self> {
        (kilohertz != 0 && mask != 0).then(|| Self { device: device.clone(), kilohertz, mask })
    }

    /// Ticks in a millisecond.
    pub fn kilohertz(&self) -> u64 {
        self.kilohertz
    }

    /// The bits of a timestamp that count.
    pub fn mask(&self) -> u64 {
        self.mask
    }

    /// Reads the clock.
    ///
    /// # Errors
    ///
    /// `Unsupported` on adapters that stamp completions but whose clock cannot be read.
    #[doc(alias("ibv_query_rt_values_ex"))]
    pub fn now(&self) -> Result<Timestamp> {
        self.device.raw().read_clock().map(Timestamp::from_ticks)
    }

    /// The time from `earlier` to `later`, between which the counter may have wrapped once.
    pub fn between(&self, earlier: Timestamp, later: Timestamp) -> Duration {
        let ticks = later.ticks().wrapping_sub(earlier.ticks()) & self.mask;
        Duration::from_nanos_u128(u128::from(ticks) * 1_000_000 / u128::from(self.kilohertz))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn durations_follow_the_rate_across_a_wrap() {
        let device = Device::open(Device::SOFT).unwrap();
        let clock = Clock::new(&device, (156_250, (1 << 48) - 1)).unwrap();
        let (before, after) =
            (Timestamp::from_ticks((1 << 48) - 56_250), Timestamp::from_ticks(1 << 60 | 100_000));
        assert_eq!(clock.between(before, after), Duration::from_millis(1));
        let slowest = Clock::new(&device, (1, u64::MAX)).unwrap();
        assert_eq!(
            slowest.between(Timestamp::from_ticks(1), Timestamp::from_ticks(0)),
            Duration::from_millis(u64::MAX)
        );
        assert!(Clock::new(&device, (0, u64::MAX)).is_none());
    }
}
