//! One of a port's sockets, with the timer of the shards that use it.

use std::io;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;

use super::socket::Socket;
use super::timer::Timer;

pub(super) struct PortSocket {
    pub socket: Socket,
    pub timer: Timer,
    /// The number by which packets [ask for this socket](super::steering). It is 0 for the socket
    /// that the port was opened with, which gets the packets that ask for none.
    pub index: u8,
}

impl PortSocket {
    pub fn new(socket: Socket, index: u8) -> io::Result<Arc<Self>> {
        Ok(Arc::new(Self { socket, timer: Timer::new()?, index }))
    }

    /// One of these is readable whenever a poll has something to do.
    pub fn descriptors(&self) -> [BorrowedFd<'_>; 2] {
        [self.socket.as_fd(), self.timer.as_fd()]
    }
}
