//! Where a driver differs from what verbs promises, and no query says so.

use std::sync::atomic::{AtomicBool, Ordering};

use super::Device;
use crate::buffer::MAX_LEN;
use crate::error::{Error, ErrorKind, Result};
use crate::log;
use crate::options::QueuePairOptions;

// These are the vendor ids that the kernel's drivers report.
const INTEL: u32 = 0x8086;
const MICROSOFT: u32 = 0x1414;
pub(super) const MELLANOX: u32 = 0x02c9;
const SOFT_ROCE: u32 = 0xff_ffff;

impl Device {
    pub fn vendor_id(&self) -> u32 {
        self.attributes.vendor_id
    }

    /// Checks that the driver will retry as `options` say.
    pub(super) fn check_retries(&self, options: &QueuePairOptions) -> Result<()> {
        if self.vendor_id() == SOFT_ROCE && options.retry_count == Some(7) {
            let message = format!(
                "{} takes a `retry_count` of 7 to mean for ever, and would never notice a lost \
                 peer; use 6",
                self.name
            );
            return Err(Error::new(ErrorKind::Unsupported, message));
        }
        // This is not refused, because a program that sets a timeout must still run everywhere.
        if matches!(self.vendor_id(), INTEL | MICROSOFT) && options.has_own_peer_timeout() {
            static WARNED: AtomicBool = AtomicBool::new(false);
            if !WARNED.swap(true, Ordering::Relaxed) {
                log::warn!(
                    device = self.name,
                    "the driver has a timeout of its own, and ignores `peer_timeout`"
                );
            }
        }
        Ok(())
    }

    /// When Soft-RoCE repeats a request, it also repeats the binding of a window that was posted
    /// after it, which fails the queue pair. Nor does it keep a peer within a window's bounds.
    pub(super) fn has_broken_windows(&self) -> bool {
        self.vendor_id() == SOFT_ROCE
    }

    /// The longest request that every port takes.
    pub(super) fn find_request_len(&self) -> usize {
        // Older kernels report 8 MiB for Soft-RoCE, which carries more.
        let ports = (1..=self.attributes.phys_port_cnt).filter(|_| self.vendor_id() != SOFT_ROCE);
        let stated = ports.filter_map(|number| Some(self.query_port(number).ok()?.max_msg_sz));
        stated.filter(|&len| len != 0).fold(MAX_LEN, |least, len| least.min(len as usize))
    }
}
