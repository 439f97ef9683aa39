//! Two hosts, each a thread in a network namespace of its own, with the relay between them.

#![allow(unsafe_code)]

use std::net::Ipv4Addr;
use std::process::Command;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::mpsc;

use libc::{c_int, c_void, socklen_t};
use tun_rs::DeviceBuilder;

use crate::relay::{self, Link};

pub const SERVER: Ipv4Addr = Ipv4Addr::new(192, 0, 2, 200);
/// The sending host has this many addresses, so that its flows can have a socket each.
pub const CLIENTS: u8 = 32;

pub fn client(index: u8) -> Ipv4Addr {
    Ipv4Addr::new(192, 0, 2, 1 + index)
}

/// While this is set, sockets get the buffers that Linux's default limits would give them.
pub static DEFAULT_BUFFERS: AtomicBool = AtomicBool::new(false);

/// Takes the place of the C library's function, because the real limits are the whole machine's.
#[unsafe(no_mangle)]
unsafe extern "C" fn setsockopt(
    socket: c_int,
    level: c_int,
    name: c_int,
    mut value: *const c_void,
    len: socklen_t,
) -> c_int {
    static DEFAULT_LIMIT: c_int = 212_992;
    let is_buffer = level == libc::SOL_SOCKET && matches!(name, libc::SO_RCVBUF | libc::SO_SNDBUF);
    if is_buffer && DEFAULT_BUFFERS.load(Relaxed) {
        value = (&raw const DEFAULT_LIMIT).cast();
    }
    // SAFETY: the caller's promise is passed on, and both buffer options take an integer.
    unsafe { libc::syscall(libc::SYS_setsockopt, socket, level, name, value, len) as c_int }
}

/// Runs `near` on the sending host and `far` on the receiving one, and returns what `near` does.
pub fn run<T: Send>(link: Link, near: impl FnOnce() -> T + Send, far: impl FnOnce() + Send) -> T {
    let (stop, (interfaces, made)) = (AtomicBool::new(false), mpsc::channel());
    let enter = |addresses: &[Ipv4Addr]| {
        // SAFETY: this changes only which network the thread, and those that it starts, see.
        assert!(unsafe { libc::unshare(libc::CLONE_NEWNET) } == 0, "this needs root");
        // TCP gets as large a window as the embedded provider does.
        std::fs::write("/proc/sys/net/ipv4/tcp_wmem", "4096 16384 67108864").unwrap();
        std::fs::write("/proc/sys/net/ipv4/tcp_rmem", "4096 131072 67108864").unwrap();
        let tun = DeviceBuilder::new().mtu(relay::MTU).build_sync().unwrap();
        for address in addresses {
            let add = ["address", "add", &format!("{address}/24"), "dev", &tun.name().unwrap()];
            assert!(Command::new("ip").args(add).status().unwrap().success());
        }
        tun.set_tx_queue_len(20_000).and_then(|()| tun.set_nonblocking(true)).unwrap();
        interfaces.send(tun).unwrap();
    };
    std::thread::scope(|scope| {
        let far = scope.spawn(|| (enter(&[SERVER]), far()));
        let near = scope.spawn(|| (enter(&Vec::from_iter((0..CLIENTS).map(client))), near()).1);
        let (ends, stop) = ([(); 2].map(|()| made.recv().unwrap()), &stop);
        scope.spawn(move || relay::run(&ends, link, stop));
        let (result, served) = (near.join(), far.join());
        stop.store(true, Relaxed);
        served.and(result).unwrap()
    })
}
