//! The floor for shared memory: a bare ring each way, with one copy at each end and no checks,
//! queues or wake-ups. Both ends spin.

#![allow(unsafe_code)]

use std::fs::File;
use std::io;
use std::net::UdpSocket;
use std::os::fd::AsRawFd;
use std::sync::atomic::{AtomicUsize, Ordering};

use super::{Arguments, Meter};

/// These two are the embedded provider's.
const CAPACITY: usize = 256 * 1024;
const FRAGMENT: usize = 32 * 1024;
/// Each counter has a page to itself.
const PAGE: usize = 4096;
const RING_LEN: usize = 2 * PAGE + CAPACITY;
/// The writer's count takes this value when it has finished.
const CLOSED: usize = usize::MAX;

struct Ring {
    start: *mut u8,
    /// How many bytes this end has passed, and how many the other end is known to have.
    own: usize,
    other: usize,
}

impl Ring {
    /// The first counter is the writer's, and the second the reader's.
    fn counter(&self, index: usize) -> &AtomicUsize {
        // SAFETY: the word is aligned, and the mapping is never removed.
        unsafe { AtomicUsize::from_ptr(self.start.add(index * PAGE).cast()) }
    }

    fn next(&self) -> *mut u8 {
        self.start.wrapping_add(2 * PAGE + self.own % CAPACITY)
    }

    fn write(&mut self, message: &[u8]) {
        for part in message.chunks(FRAGMENT) {
            while self.own + part.len() > self.other + CAPACITY {
                self.other = self.counter(1).load(Ordering::Acquire);
            }
            // SAFETY: the reader has left these bytes. Parts divide the capacity, so none wraps.
            unsafe { self.next().copy_from_nonoverlapping(part.as_ptr(), part.len()) };
            self.own += part.len();
            self.counter(0).store(self.own, Ordering::Release);
        }
    }

    /// Returns false once the writer has finished.
    fn read(&mut self, message: &mut [u8]) -> bool {
        for part in message.chunks_mut(FRAGMENT) {
            while self.other == self.own {
                self.other = self.counter(0).load(Ordering::Acquire);
            }
            if self.other == CLOSED {
                return false;
            }
            // SAFETY: the writer has published these bytes, and they do not wrap.
            unsafe { self.next().copy_to_nonoverlapping(part.as_mut_ptr(), part.len()) };
            self.own += part.len();
            if self.own.is_multiple_of(FRAGMENT) {
                self.counter(1).store(self.own, Ordering::Release);
            }
        }
        true
    }
}

pub fn run(arguments: &Arguments) -> io::Result<()> {
    let &Arguments { address, listen, echo, size, depth, .. } = arguments;
    assert!(size.is_power_of_two(), "the ring's messages are powers of two");
    // A port that is held meanwhile gives the file a name that nobody else has.
    let held = UdpSocket::bind((address.ip(), 0))?;
    let name = if listen { held.local_addr()? } else { address };
    let path = format!("/dev/shm/bare-ring-{name}");
    let file =
        File::options().read(true).write(true).create(listen).truncate(listen).open(&path)?;
    file.set_len(2 * RING_LEN as u64)?;
    let (access, descriptor) = (libc::PROT_READ | libc::PROT_WRITE, file.as_raw_fd());
    // SAFETY: the kernel chooses the address.
    let start = unsafe {
        libc::mmap(std::ptr::null_mut(), 2 * RING_LEN, access, libc::MAP_SHARED, descriptor, 0)
    };
    assert_ne!(start, libc::MAP_FAILED, "{}", io::Error::last_os_error());
    let [mut requests, mut replies] = [0, RING_LEN].map(|offset| Ring {
        start: start.cast::<u8>().wrapping_add(offset),
        own: 0,
        other: 0,
    });

    let mut target = vec![0; size];
    if listen {
        eprintln!("listening on {name}");
        while requests.read(&mut target) {
            if echo {
                replies.write(&target);
            }
        }
        return Ok(());
    }
    std::fs::remove_file(path)?;
    let (source, mut meter) = (vec![0x5a; size * depth], Meter::new(arguments));
    // Reading the clock for each message would take longer than sending it.
    for (count, message) in (1_u64..).zip(source.chunks(size).cycle()) {
        requests.write(message);
        if echo {
            replies.read(&mut target);
        }
        if count.is_multiple_of(64) && !meter.count(64.0) {
            break;
        }
    }
    requests.counter(0).store(CLOSED, Ordering::Release);
    meter.print();
    Ok(())
}
