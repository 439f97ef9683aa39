//! Which devices are close to a memory.

#![allow(unsafe_code)]

use std::ptr;
use std::sync::{Mutex, OnceLock};

use crate::buffer::{Location, Medium};
use crate::device::Device;
use crate::sync::lock;

/// How well a device is placed to reach a memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Affinity {
    /// It is on the memory's NUMA node, or was [preferred](crate::LocalMemory::prefer), or nothing
    /// is known.
    Near,
    /// It is on another NUMA node.
    Far,
    /// Other devices were preferred.
    LastResort,
}

#[derive(Default)]
pub(super) struct Placement {
    /// The names of the devices that the user prefers.
    preferred: Mutex<Vec<String>>,
    /// Asking takes a system call, so that is done once, and only if a device has a node.
    node: OnceLock<Option<u32>>,
}

impl Placement {
    pub fn prefer(&self, names: Vec<String>) {
        *lock(&self.preferred) = names;
    }

    pub fn affinity(&self, memory: Location, device: &Device) -> Affinity {
        let node_of_memory = || *self.node.get_or_init(|| numa_node(memory));
        judge(&lock(&self.preferred), device.name(), device.numa_node(), node_of_memory)
    }
}

fn judge(
    preferred: &[String],
    name: &str,
    node_of_device: Option<u32>,
    node_of_memory: impl FnOnce() -> Option<u32>,
) -> Affinity {
    if !preferred.is_empty() {
        let is_preferred = preferred.iter().any(|it| it == name);
        return if is_preferred { Affinity::Near } else { Affinity::LastResort };
    }
    let is_far = node_of_device.is_some_and(|node| node_of_memory().is_some_and(|it| it != node));
    if is_far { Affinity::Far } else { Affinity::Near }
}

/// The node of the memory's first page, unless that has none yet or a sandbox refuses to tell.
fn numa_node(memory: Location) -> Option<u32> {
    let (page, mut node) = (memory.span.as_ptr(), -1 as libc::c_int);
    let no_targets = ptr::null::<libc::c_int>();
    // SAFETY: without target nodes the call moves nothing. It reads one address, and writes one
    // status.
    let mut ask = || unsafe {
        libc::syscall(libc::SYS_move_pages, 0, 1_usize, &page, no_targets, &mut node, 0)
    };
    (memory.medium == Medium::Host && ask() == 0).then(|| node.try_into().ok())?
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::device::numa_node_in;

    #[test]
    fn a_device_is_far_only_if_sysfs_puts_it_on_another_node() {
        let sysfs = tempfile::tempdir().unwrap();
        for (name, node) in [("near", "1\n"), ("far", "0\n"), ("nowhere", "-1\n")] {
            let folder = sysfs.path().join(name).join("device");
            std::fs::create_dir_all(&folder).unwrap();
            std::fs::write(folder.join("numa_node"), node).unwrap();
        }
        let judge_all = |preferred: &[String], node| {
            ["near", "far", "nowhere", "absent"]
                .map(|name| judge(preferred, name, numa_node_in(sysfs.path(), name), || node))
        };
        use Affinity::{Far, LastResort, Near};
        assert_eq!(judge_all(&[], Some(1)), [Near, Far, Near, Near]);
        assert_eq!(judge_all(&[], None), [Near; 4]);
        assert_eq!(judge_all(&["far".into()], Some(1)), [LastResort, Near, LastResort, LastResort]);
    }
}
