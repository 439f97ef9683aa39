//! Wall-clock times on mlx5, converted from raw ticks after the poll.
//!
//! If the driver converts them itself, `ibv_start_poll` can take a completion and then fail with
//! `EBUSY` while the kernel adjusts the clock. The completion is lost, and before rdma-core 53 the
//! queue also stays locked.

#![allow(unsafe_code)]

use zerocopy::FromZeros;

use super::Device;
use super::abi::*;
use super::drivers::MELLANOX;
use super::library::Mlx5;
use crate::work::{Fields, Report};

/// The kernel's adjustment is a few stores, so this many tries outlast it unless it is preempted.
const BUSY_TRIES: usize = 1000;

impl Device {
    /// mlx5's own library, if that driver runs the device and can convert its ticks.
    pub(super) fn find_tick_converter(&self) -> Option<&'static Mlx5> {
        let library = (self.vendor_id() == MELLANOX).then(Mlx5::get)?.ok()?;
        let (context, mut clock) = (self.context.as_ptr(), mlx5dv_clock_info::new_zeroed());
        // SAFETY: the context is open, and is passed to mlx5's library only once that has claimed
        // its device. The clock is a whole struct.
        let converts = unsafe {
            (library.mlx5dv_is_supported)((*context).device)
                && matches!((library.mlx5dv_get_clock_info)(context, &mut clock), 0 | libc::EBUSY)
        };
        converts.then_some(library)
    }

    /// What to ask the driver for, so that completions can have `fields`.
    pub(super) fn fields_from_driver(&self, fields: Fields) -> Fields {
        match self.tick_converter {
            Some(_) if fields.contains(Fields::WALL_CLOCK) => {
                (fields - Fields::WALL_CLOCK) | Fields::TIMESTAMP
            }
            _ => fields,
        }
    }

    pub(super) fn add_wall_clock(&self, report: &mut Report) {
        if let Some(time) = report.ticks().and_then(|ticks| self.wall_clock_at(ticks)) {
            report.set_wall_clock(time);
        }
    }

    /// The nanoseconds since the epoch that `ticks` stand for, if the clock can be read.
    fn wall_clock_at(&self, ticks: u64) -> Option<u64> {
        let (library, mut clock) = (self.tick_converter?, mlx5dv_clock_info::new_zeroed());
        for _ in 0..BUSY_TRIES {
            // SAFETY: the context is open and is mlx5's, and the clock is a whole struct.
            match unsafe { (library.mlx5dv_get_clock_info)(self.context.as_ptr(), &mut clock) } {
                0 => return nanoseconds_at(&clock, ticks),
                libc::EBUSY => std::thread::yield_now(),
                _ => break,
            }
        }
        None
    }
}

/// The clock gives the time at one reading of the counter, and the length of a tick as a binary
/// fraction. `ticks` is on whichever side of that reading is nearer, since the counter wraps.
fn nanoseconds_at(clock: &mlx5dv_clock_info, ticks: u64) -> Option<u64> {
    let later = i128::from(ticks.wrapping_sub(clock.last_cycles) & clock.mask);
    let period = i128::from(clock.mask) + 1;
    let distance = if later < period / 2 { later } else { later - period };
    let scaled = distance * i128::from(clock.mult) + i128::from(clock.frac);
    u64::try_from(i128::from(clock.nsec) + scaled.checked_shr(clock.shift)?).ok()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn ticks_convert_on_both_sides_of_the_reading_and_across_a_wrap() {
        // A tick is 2.5 ns, and the reading was at 1000.5 ns.
        let clock = mlx5dv_clock_info {
            nsec: 1000,
            last_cycles: 250,
            frac: 1,
            mult: 5,
            shift: 1,
            mask: 255,
        };
        let times = [250, 251, 4, 246].map(|ticks| nanoseconds_at(&clock, ticks));
        assert_eq!(times, [1000, 1003, 1025, 990].map(Some));
    }
}
