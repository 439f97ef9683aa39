//! Unix sockets with abstract names, which have no permissions, so any user can be at the other end.
//!
//! That user can send descriptors. Closing the socket closes those too, which can take as long as
//! their sender likes, as with a TCP socket that lingers. So a thread of its own does it.

use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::{Arc, LazyLock};

use rustix::io::Errno;
use rustix::net::{Shutdown, SocketFlags, accept_with, shutdown};
use rustix::process::geteuid;

use super::cmsg;

/// While this many threads are waiting, the process makes and accepts no further sockets.
const MAX_THREADS: usize = 64;
/// The kernel shows every user that a user namespace does not map as this one.
const OVERFLOW_USER: u32 = 65534;

/// Each of the threads holds a clone.
static THREADS: LazyLock<Arc<()>> = LazyLock::new(Arc::default);

pub(crate) fn check_room() -> io::Result<()> {
    match Arc::strong_count(&THREADS) > MAX_THREADS {
        true => Err(io::Error::other("another user has sent descriptors that take long to close")),
        false => Ok(()),
    }
}

pub(crate) struct UnixSocket {
    /// Only dropping takes it.
    socket: Option<OwnedFd>,
    /// Who is at the other end, if that is known.
    user: Option<u32>,
}

impl UnixSocket {
    /// For a listener, or a socket whose peer does not matter.
    pub fn unchecked(socket: impl Into<OwnedFd>) -> Self {
        Self { socket: Some(socket.into()), user: None }
    }

    pub fn connected(socket: OwnedFd) -> Self {
        let maps_everyone = || {
            let map = std::fs::read_to_string("/proc/self/uid_map").unwrap_or_default();
            map.split_whitespace().eq(["0", "0", "4294967295"])
        };
        let user = cmsg::peer_user(&socket).ok();
        Self {
            socket: Some(socket),
            user: user.filter(|&it| it != OVERFLOW_USER || maps_everyone()),
        }
    }

    /// Returns `None` if nobody is waiting at this listener.
    pub fn accept(&self) -> io::Result<Option<Self>> {
        check_room()?;
        match accept_with(self, SocketFlags::CLOEXEC | SocketFlags::NONBLOCK) {
            Err(Errno::AGAIN | Errno::INTR | Errno::CONNABORTED) => Ok(None),
            socket => Ok(Some(Self::connected(socket?))),
        }
    }

    pub fn is_same_user(&self) -> bool {
        self.user == Some(geteuid().as_raw())
    }

    pub fn is_root(&self) -> bool {
        self.user == Some(0)
    }
}

impl AsFd for UnixSocket {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.socket.as_ref().expect("it has not been dropped").as_fd()
    }
}

impl Drop for UnixSocket {
    fn drop(&mut self) {
        let Some(socket) = self.socket.take().filter(|_| !self.is_same_user()) else { return };
        // Nothing more can come after this, and descriptors come only with bytes. A listener cannot
        // count the bytes of the connections that wait in it, and gives an error.
        let _ = shutdown(&socket, Shutdown::Both);
        if rustix::io::ioctl_fionread(&socket) != Ok(0) {
            let closed = (socket, THREADS.clone());
            let _ =
                std::thread::Builder::new().name("rdma-close".into()).spawn(move || drop(closed));
        }
    }
}

#[test]
fn a_lingering_socket_that_was_sent_does_not_hold_up_whoever_drops_the_receiver() {
    use std::io::{IoSlice, Read, Write};
    use std::net::{TcpListener, TcpStream};
    use std::time::Duration;

    use rustix::net::{SendAncillaryBuffer, SendAncillaryMessage, SendFlags, sendmsg, sockopt};

    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let mut lingering = TcpStream::connect(listener.local_addr().unwrap()).unwrap();
    lingering.set_nonblocking(true).unwrap();
    while lingering.write(&[0; 65_536]).is_ok() {}
    sockopt::set_socket_linger(&lingering, Some(Duration::from_secs(60))).unwrap();
    let (sender, receiver) = std::os::unix::net::UnixStream::pair().unwrap();
    let mut space = [std::mem::MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
    let (mut control, descriptors) = (SendAncillaryBuffer::new(&mut space), [lingering.as_fd()]);
    control.push(SendAncillaryMessage::ScmRights(&descriptors));
    sendmsg(&sender, &[IoSlice::new(b"x")], &mut control, SendFlags::empty()).unwrap();
    drop(lingering);

    drop(UnixSocket::unchecked(receiver));
    // The close cannot end before the bytes have been read.
    assert!(Arc::strong_count(&THREADS) > 1);
    listener.accept().unwrap().0.read_to_end(&mut Vec::new()).unwrap();
}
