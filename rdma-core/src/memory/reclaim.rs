//! Drops a user's storage when a posted request, and not the user, was the last to hold it.
//!
//! That request is freed by whichever thread drains the completion queue next, in the middle of a
//! call that has nothing to do with the storage. The storage's destructor must not run there: it
//! may take a lock that the caller holds, block, or panic. So it runs on a thread of its own, which
//! exists only while there is something to drop.

use std::collections::VecDeque;
use std::sync::Mutex;

use super::storage::Pinned;
use crate::log;
use crate::sync::{contain_panic, lock};

struct Backlog {
    storage: VecDeque<Pinned>,
    has_thread: bool,
}

static BACKLOG: Mutex<Backlog> =
    Mutex::new(Backlog { storage: VecDeque::new(), has_thread: false });

pub(super) fn drop_in_background(storage: Pinned) {
    let mut backlog = lock(&BACKLOG);
    backlog.storage.push_back(storage);
    if std::mem::replace(&mut backlog.has_thread, true) {
        return;
    }
    drop(backlog);
    if let Err(error) = std::thread::Builder::new().name("rdma-reclaim".into()).spawn(run) {
        lock(&BACKLOG).has_thread = false;
        log::warn!(%error, "no thread can drop a cancelled transfer's memory; keeping it for now");
    }
}

fn run() {
    loop {
        let mut backlog = lock(&BACKLOG);
        let Some(storage) = backlog.storage.pop_front() else {
            backlog.has_thread = false;
            return;
        };
        drop(backlog);
        contain_panic(|| drop(storage));
    }
}
