//! What the benchmarks share: taking turns, summing up rounds, and printing tables.

mod statistics;
pub mod table;
pub mod transport;

use std::time::Duration;

pub use statistics::{median, quartiles};

/// Whether `BENCH_QUICK` asks only to see that a benchmark works.
pub fn is_quick() -> bool {
    std::env::var_os("BENCH_QUICK").is_some_and(|value| !value.is_empty())
}

/// The `usual` number of rounds, or one in a quick run.
pub fn rounds(usual: usize) -> usize {
    if is_quick() { 1 } else { usual }
}

/// The link that two local ends of the embedded provider use.
pub fn local_link() -> &'static str {
    let is_off = std::env::var_os("RDMA_SHARED_MEMORY").is_some_and(|value| value == "0");
    if is_off { "UDP" } else { "shared memory" }
}

/// The CPU time that all threads of a running process have used.
#[allow(unsafe_code)]
pub fn cpu_time(process: u32) -> Duration {
    let (mut clock, mut time) = (0, libc::timespec::default());
    // SAFETY: each call only writes to the place that it is given.
    let has_read = unsafe {
        libc::clock_getcpuclockid(process as libc::pid_t, &mut clock) == 0
            && libc::clock_gettime(clock, &mut time) == 0
    };
    assert!(has_read, "process {process} has ended");
    Duration::new(time.tv_sec as u64, time.tv_nsec as u32)
}
