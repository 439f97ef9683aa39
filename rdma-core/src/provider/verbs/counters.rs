//! An adapter's retransmissions and receiver-not-ready waits, which only its driver counts.

use std::fs;
use std::path::Path;

/// Each driver has its own names for these counters in sysfs. Only Soft-RoCE's are known.
const NAMES: [&str; 2] = ["completer_retry_err", "rcvd_rnr_err"];

/// Returns the retransmissions and the waits, summed over all ports and all processes.
pub(super) fn read(device: &str) -> Option<(u64, u64)> {
    let ports = Path::new("/sys/class/infiniband").join(device).join("ports");
    let [retransmissions, waits] = NAMES.map(|name| {
        let read = |port: std::io::Result<fs::DirEntry>| {
            let text = fs::read_to_string(port.ok()?.path().join("hw_counters").join(name)).ok()?;
            text.trim().parse::<u64>().ok()
        };
        fs::read_dir(&ports).ok()?.try_fold(0u64, |sum, port| Some(sum.wrapping_add(read(port)?)))
    });
    retransmissions.zip(waits)
}
