//! Hands a service's UDP port to a new listener while the old one's connections go on.
//!
//! A process that has dropped its listener, and still has connections on the port, waits on an
//! abstract Unix socket named after the address. A successor that finds the port in use asks there.
//! The old process then opens a connected UDP socket for each of its peers, which the kernel prefers
//! for their packets, and lets the address be bound again. The successor binds it, gets all other
//! packets because its socket is the newest, and makes the address exclusive once more.

use std::collections::{HashMap, HashSet};
use std::io::{self, Read};
use std::net::{SocketAddr, SocketAddrV6};
use std::os::fd::{AsFd, AsRawFd, OwnedFd, RawFd};
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{self, UnixListener};
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use rustix::event::{Timespec, epoll};
use rustix::net::SendFlags;
use socket2::{Domain, SockAddr, Type};

use super::port::Port;
use super::socket::{Sharing, Socket};
use crate::error::{Error, Result};
use crate::event_fd::EventFd;
use crate::log;
use crate::provider::soft::link::unix::{self, UnixSocket};
use crate::transport::Flow;

/// This many earlier processes can have connections on one address at a time.
const SLOTS: usize = 8;
/// How long a successor waits for a process that may be stopped.
const ANSWER_TIMEOUT: Duration = Duration::from_secs(1);
/// The sockets of peers that have left are closed this often.
const PRUNE_INTERVAL: Duration = Duration::from_secs(1);
/// The whole answer, if the port may be bound.
const AGREED: [u8; 1] = [1];

fn names(address: SocketAddr) -> impl Iterator<Item = String> {
    (0..SLOTS).map(move |slot| format!("rdma-handover/{address}/{slot}"))
}

/// Asks the processes that no longer listen on `address` to let it be bound. Returns whether any has.
pub(super) fn request(address: SocketAddr) -> bool {
    let ask = |name: String| {
        unix::check_room()?;
        let socket = socket2::Socket::new(Domain::UNIX, Type::STREAM, None)?;
        socket.set_write_timeout(Some(ANSWER_TIMEOUT))?;
        socket.set_read_timeout(Some(ANSWER_TIMEOUT))?;
        socket.connect(&SockAddr::unix(format!("\0{name}"))?)?;
        let (socket, mut answer) = (UnixSocket::connected(socket.into()), [0]);
        (&*socket2::SockRef::from(&socket)).read_exact(&mut answer).map(|()| answer == AGREED)
    };
    names(address).map(ask).filter(|answer| matches!(answer, Ok(true))).count() > 0
}

/// The thread that waits for a successor, and afterwards reads the connected sockets. Dropping this
/// ends it.
pub(super) struct Handover {
    stop: Arc<EventFd>,
    thread: Option<JoinHandle<()>>,
}

impl Handover {
    /// `on_handed_over` runs before the successor is answered.
    pub fn offer(port: Arc<Port>, on_handed_over: impl Fn() + Send + 'static) -> Result<Self> {
        let (address, stop) = (port.address(), Arc::new(EventFd::new()?));
        let start = || {
            let bind = |name| UnixListener::bind_addr(&net::SocketAddr::from_abstract_name(name)?);
            let requests = names(address).find_map(|name| bind(name).ok());
            let requests = requests.ok_or(io::ErrorKind::AddrInUse)?;
            requests.set_nonblocking(true)?;
            let requests = UnixSocket::unchecked(requests);
            let events = epoll::create(epoll::CreateFlags::CLOEXEC)?;
            watch(&events, &*stop).and_then(|()| watch(&events, &requests))?;
            let (peers, stop) = (HashMap::new(), stop.clone());
            let server = Server { port, requests, stop, events, peers };
            let thread = std::thread::Builder::new().name("rdma-handover".into());
            thread.spawn(move || server.run(on_handed_over))
        };
        let thread = start().map_err(|error| Error::os(format_args!("offer {address}"), error))?;
        Ok(Self { stop, thread: Some(thread) })
    }
}

impl Drop for Handover {
    fn drop(&mut self) {
        self.stop.signal();
        self.thread.take().map(JoinHandle::join);
    }
}

struct Server {
    port: Arc<Port>,
    stop: Arc<EventFd>,
    events: OwnedFd,
    peers: HashMap<RawFd, (Ends, Socket)>,
    /// This closes after the UDP sockets, so a successor that gets no answer finds the port free.
    requests: UnixSocket,
}

/// The local and the remote address of a connected socket.
type Ends = (SocketAddr, SocketAddr);

impl Server {
    fn run(mut self, on_handed_over: impl Fn()) {
        let (mut events, mut pruned_at) = (Vec::with_capacity(64), Instant::now());
        loop {
            let timeout =
                Timespec::try_from(PRUNE_INTERVAL).ok().filter(|_| !self.peers.is_empty());
            events.clear();
            let room = rustix::buffer::spare_capacity(&mut events);
            let _ = epoll::wait(&self.events, room, timeout.as_ref());
            for &epoll::Event { flags, data, .. } in &events {
                let descriptor = data.u64() as RawFd;
                if descriptor == self.stop.as_fd().as_raw_fd() {
                    return;
                } else if let Some((_, socket)) = self.peers.get(&descriptor) {
                    socket
                        .may_have_errors
                        .fetch_or(flags.contains(epoll::EventFlags::ERR), Relaxed);
                    self.port.poll_in_background(&self.port.first, socket);
                } else if let Err(error) = self.answer(&on_handed_over) {
                    log::warn!(address = %self.port.address(), %error, "cannot hand the port over");
                    // The request may still be waiting, as when descriptors have run out.
                    std::thread::sleep(Duration::from_millis(10));
                }
            }
            if pruned_at.elapsed() >= PRUNE_INTERVAL {
                let current = self.port.cm.locked(|state| ends_of(state.engine.cm.flows()));
                self.peers.retain(|_, (ends, _)| current.contains(ends));
                pruned_at = Instant::now();
            }
        }
    }

    fn answer(&mut self, on_handed_over: impl Fn()) -> io::Result<()> {
        // Whoever shares a port can take its packets, so only this user and root may.
        let is_trusted = |peer: &UnixSocket| peer.is_same_user() || peer.is_root();
        let Some(successor) = self.requests.accept()?.filter(is_trusted) else { return Ok(()) };
        // From here on nothing in this process can listen on the port, so no peer is added.
        let peers = self.port.cm.locked(|state| {
            let was_handed_over = state.channels.is_handed_over;
            state.channels.is_handed_over |= state.channels.listeners.is_empty();
            let peers =
                if was_handed_over { HashSet::new() } else { ends_of(state.engine.cm.flows()) };
            state.channels.is_handed_over.then_some(peers)
        });
        let Some(peers) = peers else { return Ok(()) };
        let mut connect_all = || {
            self.port.set_shared(true)?;
            peers.iter().try_for_each(|&ends| self.connect(ends).or_else(unless_unreachable))
        };
        if let Err(error) = connect_all() {
            self.peers.clear();
            self.port.cm.locked(|state| state.channels.is_handed_over = false);
            return self.port.set_shared(false).and(Err(error));
        }
        on_handed_over();
        log::debug!(address = %self.port.address(), peers = self.peers.len(), "port handed over");
        // A successor that has given up must not raise SIGPIPE here.
        Ok(rustix::net::send(&successor, &AGREED, SendFlags::NOSIGNAL).map(drop)?)
    }

    fn connect(&mut self, ends @ (mut local, remote): Ends) -> io::Result<()> {
        // A link-local address is on the interface through which the peer is reached.
        if let (SocketAddr::V6(own), SocketAddr::V6(remote)) = (local, remote) {
            local = SocketAddrV6::new(*own.ip(), own.port(), 0, remote.scope_id()).into();
        }
        let socket = Socket::bind(local, Sharing::Shared)?;
        socket.connect(remote)?;
        watch(&self.events, &socket)?;
        self.peers.insert(socket.as_fd().as_raw_fd(), (ends, socket));
        Ok(())
    }
}

/// A peer whose route or local address has gone cannot be answered, and must not hold up the rest.
fn unless_unreachable(error: io::Error) -> io::Result<()> {
    use libc::{EACCES, EADDRNOTAVAIL, EHOSTUNREACH, EINVAL, ENETUNREACH, ENODEV};
    match error.raw_os_error() {
        Some(EACCES | EADDRNOTAVAIL | EHOSTUNREACH | EINVAL | ENETUNREACH | ENODEV) => Ok(()),
        _ => Err(error),
    }
}

fn ends_of(flows: impl Iterator<Item = Flow>) -> HashSet<Ends> {
    flows.map(|flow| (flow.local, flow.remote)).collect()
}

fn watch(events: &OwnedFd, source: &impl AsFd) -> io::Result<()> {
    let data = epoll::EventData::new_u64(source.as_fd().as_raw_fd() as u64);
    Ok(epoll::add(events, source, data, epoll::EventFlags::IN)?)
}
