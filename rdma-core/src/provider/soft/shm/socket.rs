//! The Unix sockets beside the shared memory. They have abstract names, which belong to the network
//! namespace and leave no file behind. None of these calls blocks or raises a signal.

use std::io::{self, IoSlice, IoSliceMut};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use rustix::io::Errno;
use rustix::net::{
    self, AddressFamily, RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, SendAncillaryBuffer,
    SendAncillaryMessage, SendFlags, SocketAddrUnix, SocketFlags, SocketType,
};
use rustix::process::{Resource, getrlimit};

use crate::provider::soft::link::unix::{self, UnixSocket};
use crate::wire::shm::{HELLO, RendezvousId};

/// A process has at most this many links, and they take at most this share of its descriptors.
const MAX_LINKS: u64 = 4096;
const DESCRIPTOR_SHARE: u64 = 8;

const FLAGS: SocketFlags = SocketFlags::CLOEXEC.union(SocketFlags::NONBLOCK);
const SEND_FLAGS: SendFlags = SendFlags::DONTWAIT.union(SendFlags::NOSIGNAL);

static LINKS: AtomicU64 = AtomicU64::new(0);

fn open(id: RendezvousId) -> io::Result<(OwnedFd, SocketAddrUnix)> {
    unix::check_room()?;
    let name = SocketAddrUnix::new_abstract_name(format!("rdma-shm/{id:08x}").as_bytes())?;
    Ok((net::socket_with(AddressFamily::UNIX, SocketType::STREAM, FLAGS, None)?, name))
}

pub(super) fn listen(id: RendezvousId) -> io::Result<UnixSocket> {
    let (socket, name) = open(id)?;
    net::bind(&socket, &name)?;
    net::listen(&socket, MAX_LINKS as i32)?;
    Ok(UnixSocket::unchecked(socket))
}

/// A link's socket. It counts towards the process's limit of links.
pub(super) struct LinkSocket(UnixSocket);

impl LinkSocket {
    pub fn new(socket: UnixSocket) -> io::Result<Self> {
        let descriptors = getrlimit(Resource::Nofile).current.unwrap_or(u64::MAX);
        let limit = MAX_LINKS.min(descriptors / DESCRIPTOR_SHARE);
        match LINKS.fetch_update(Relaxed, Relaxed, |links| (links < limit).then_some(links + 1)) {
            Ok(_) => Ok(Self(socket)),
            Err(_) => Err(io::Error::other(format!(
                "this process has {limit} links, which is an eighth of `ulimit -n` or {MAX_LINKS}"
            ))),
        }
    }

    pub fn connect(id: RendezvousId) -> io::Result<Self> {
        let (socket, name) = open(id)?;
        net::connect(&socket, &name).map_err(|error| match error {
            Errno::CONNREFUSED => {
                io::Error::other("the peer is in another network namespace, or has ended")
            }
            error => error.into(),
        })?;
        Self::new(UnixSocket::connected(socket))
    }

    pub fn is_same_user(&self) -> bool {
        self.0.is_same_user()
    }

    pub fn send_hello(&self, memory: &OwnedFd) -> io::Result<()> {
        let (mut space, descriptors) =
            ([MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))], [memory.as_fd()]);
        let mut control = SendAncillaryBuffer::new(&mut space);
        control.push(SendAncillaryMessage::ScmRights(&descriptors));
        Ok(net::sendmsg(self, &[IoSlice::new(HELLO)], &mut control, SEND_FLAGS).map(drop)?)
    }

    /// Returns the memory that the peer has sent.
    pub fn receive_hello(&self) -> io::Result<OwnedFd> {
        let (mut space, mut hello) =
            ([MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))], [0; HELLO.len()]);
        let mut control = RecvAncillaryBuffer::new(&mut space);
        let flags = RecvFlags::DONTWAIT | RecvFlags::CMSG_CLOEXEC;
        net::recvmsg(self, &mut [IoSliceMut::new(&mut hello)], &mut control, flags)?;
        let memory = control.drain().find_map(|message| match message {
            RecvAncillaryMessage::ScmRights(mut descriptors) => descriptors.next(),
            _ => None,
        });
        let problem = "the peer has another version, or this process has no descriptor left";
        memory.filter(|_| hello == *HELLO).ok_or_else(|| io::Error::other(problem))
    }

    /// A failure means that the peer has ended, or has many wake-ups unread, so it loses nothing.
    pub fn wake_peer(&self) {
        let _ = net::send(self, &[0], SEND_FLAGS);
    }

    pub fn discard_wake_ups(&self) {
        let _ = net::recv(self, &mut [0; 512], RecvFlags::DONTWAIT);
    }

    /// Both ends then see a hang-up.
    pub fn shut_down(&self) {
        let _ = net::shutdown(self, net::Shutdown::Both);
    }
}

impl AsFd for LinkSocket {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

impl Drop for LinkSocket {
    fn drop(&mut self) {
        LINKS.fetch_sub(1, Relaxed);
    }
}
