//! The port numbers in connectors' local addresses.
//!
//! Connections share their UDP port, so each has a further number by which its peer can tell it from
//! the others. A socket to reserve it would cost a descriptor. So the number is unique only in this
//! process, and a listener refuses one that another process on this host has given it.

use std::collections::BTreeSet;
use std::sync::Mutex;

use crate::error::{Error, ErrorKind, Result};
use crate::host;
use crate::sync::lock;

/// Some servers trust the numbers below this.
const FIRST: u16 = 1024;

static IN_USE: Mutex<BTreeSet<u16>> = Mutex::new(BTreeSet::new());

/// A number that is free again once this is dropped.
pub(super) struct SourcePort(u16);

impl SourcePort {
    pub fn draw() -> Result<Self> {
        let start = FIRST + (host::random()? % u64::from(u16::MAX - FIRST)) as u16;
        let mut in_use = lock(&IN_USE);
        let free = (start..=u16::MAX).chain(FIRST..start).find(|&number| in_use.insert(number));
        free.map(Self).ok_or_else(|| {
            let message = format!(
                "this process has {} outgoing connections, and no port number for another",
                in_use.len()
            );
            Error::new(ErrorKind::ResourcesExhausted, message)
        })
    }

    pub fn number(&self) -> u16 {
        self.0
    }
}

impl Drop for SourcePort {
    fn drop(&mut self) {
        lock(&IN_USE).remove(&self.0);
    }
}
