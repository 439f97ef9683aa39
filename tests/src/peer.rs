//! Drives an `echo-peer` process, and watches it through /proc.

use std::io::{BufRead, BufReader, Write};
use std::net::SocketAddr;
use std::process::{Child, ChildStdout, Command, Stdio};
use std::time::Duration;

use rustix::process::{Pid, Signal, kill_process};
use serde_json::Value;

/// A running `echo-peer`, which is killed when this is dropped.
#[derive(Debug)]
pub struct Peer {
    child: Child,
    answers: BufReader<ChildStdout>,
}

/// What a process holds.
#[derive(Clone, Copy, Debug)]
pub struct Usage {
    /// Open descriptors.
    pub descriptors: usize,
    /// Threads.
    pub threads: usize,
    /// Bytes allocated and not freed.
    pub heap: usize,
    /// Bytes mapped outside the heap, which is where buffers are.
    pub mapped: usize,
    /// Bytes in memory, with those that the allocator keeps for later.
    pub resident: usize,
}

impl Peer {
    /// Runs `command`, with the timers that its connections get.
    pub fn start(command: &mut Command, keep_alive: Duration, peer_timeout: Duration) -> Self {
        // The C library's further arenas, and the stacks that it caches, would count as mapped.
        let tunables = "glibc.malloc.arena_max=1:glibc.pthread.stack_cache_size=0";
        command.env("GLIBC_TUNABLES", tunables).stdin(Stdio::piped()).stdout(Stdio::piped());
        let mut child = command.spawn().unwrap();
        let mut peer = Self { answers: BufReader::new(child.stdout.take().unwrap()), child };
        peer.ask(&format!("timers {} {}", keep_alive.as_millis(), peer_timeout.as_millis()));
        peer
    }

    /// Gives a command, and does not wait.
    pub fn tell(&mut self, command: &str) {
        writeln!(self.child.stdin.as_mut().unwrap(), "{command}").unwrap();
    }

    /// Waits until the oldest command has been carried out.
    pub fn answer(&mut self) -> String {
        (&mut self.answers).lines().next().expect("the peer failed").unwrap()
    }

    /// Has a command carried out.
    pub fn ask(&mut self, command: &str) -> String {
        self.tell(command);
        self.answer()
    }

    /// Starts an echo server on the device under test.
    pub fn listen(&mut self) -> SocketAddr {
        self.ask(&format!("listen {}", SocketAddr::new(crate::host(), 0))).parse().unwrap()
    }

    /// Sends a signal, and for `STOP` and `KILL` waits until no thread runs.
    pub fn signal(&self, signal: Signal) {
        kill_process(Pid::from_child(&self.child), signal).unwrap();
        let is_halted =
            |status: String| status.contains("State:\tT") || status.contains("State:\tZ");
        while [Signal::STOP, Signal::KILL].contains(&signal) && !self.threads().all(is_halted) {
            std::thread::sleep(Duration::from_millis(1));
        }
    }

    /// The counters of its device.
    pub fn counters(&mut self) -> Value {
        self.report()["counters"].take()
    }

    /// What it holds now.
    pub fn usage(&mut self) -> Usage {
        let heap = self.report()["heap"].as_u64().unwrap() as usize;
        let descriptors = self.descriptors();
        let status = self.threads().next().unwrap();
        let maps = std::fs::read_to_string(self.proc("maps")).unwrap();
        let len = |mapping: &str| {
            let mut bounds =
                mapping.split(['-', ' ']).flat_map(|hex| usize::from_str_radix(hex, 16));
            bounds.next().unwrap().abs_diff(bounds.next().unwrap())
        };
        let mapped = maps.lines().filter(|mapping| !mapping.ends_with("[heap]")).map(len).sum();
        let (threads, resident) = (field(&status, "Threads:"), field(&status, "VmRSS:") << 10);
        Usage { descriptors, threads, heap, mapped, resident }
    }

    /// How many descriptors it has open.
    pub fn descriptors(&self) -> usize {
        self.entries("fd").count()
    }

    /// The bytes of links through shared memory that are in its page tables.
    pub fn shared_memory(&self) -> usize {
        field(&self.threads().next().unwrap(), "RssShmem:") << 10
    }

    /// How often its threads have gone to sleep.
    pub fn sleeps(&self) -> usize {
        self.threads().map(|status| field(&status, "\nvoluntary_ctxt_switches:")).sum()
    }

    /// The path of one of its entries in /proc.
    pub fn proc(&self, entry: &str) -> String {
        format!("/proc/{}/{entry}", self.child.id())
    }

    fn report(&mut self) -> Value {
        serde_json::from_str(&self.ask("usage")).unwrap()
    }

    fn entries(&self, folder: &str) -> impl Iterator<Item = std::fs::DirEntry> {
        std::fs::read_dir(self.proc(folder)).unwrap().flatten()
    }

    /// The status of each.
    fn threads(&self) -> impl Iterator<Item = String> {
        self.entries("task").flat_map(|task| std::fs::read_to_string(task.path().join("status")))
    }
}

fn field(status: &str, name: &str) -> usize {
    status.split_once(name).unwrap().1.split_whitespace().next().unwrap().parse().unwrap()
}

impl Drop for Peer {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}
