//! The baseline of `vnic-tcp`: each frame of a TAP interface is one UDP datagram, with no header,
//! check or counter. `tap_relay threads|poll INTERFACE MTU LOCAL PEER`

use std::error::Error;
use std::io;
use std::net::UdpSocket;

use rustix::event::{PollFd, PollFlags, poll};
use rustix::net::sockopt::{set_socket_recv_buffer_size, set_socket_send_buffer_size};
use tun_rs::{DeviceBuilder, Layer};

/// As much as the embedded provider asks for.
const SOCKET_BUFFER_LEN: usize = 4 << 20;

/// Passes frames on until none is waiting, but at most 64. One that cannot be written is lost.
fn pass(
    buffer: &mut [u8],
    read: impl Fn(&mut [u8]) -> io::Result<usize>,
    write: impl Fn(&[u8]) -> io::Result<usize>,
) {
    for _ in 0..64 {
        let Ok(len) = read(buffer) else { return };
        let _ = write(&buffer[..len]);
    }
}

fn main() -> Result<(), Box<dyn Error>> {
    let [_, style, name, mtu, local, peer] = &std::env::args().collect::<Vec<_>>()[..] else {
        return Err("usage: tap_relay threads|poll INTERFACE MTU LOCAL PEER".into());
    };
    let socket = UdpSocket::bind(local)?;
    socket.connect(peer)?;
    set_socket_recv_buffer_size(&socket, SOCKET_BUFFER_LEN)?;
    set_socket_send_buffer_size(&socket, SOCKET_BUFFER_LEN)?;
    let tap = DeviceBuilder::new().name(name).layer(Layer::L2).mtu(mtu.parse()?).build_sync()?;
    let outward =
        |buffer: &mut [u8]| pass(buffer, |room| tap.recv(room), |frame| socket.send(frame));
    let inward =
        |buffer: &mut [u8]| pass(buffer, |room| socket.recv(room), |frame| tap.send(frame));
    let (mut first, mut second) = ([0; 8192], [0; 8192]);

    if style == "threads" {
        std::thread::scope(|scope| {
            scope.spawn(|| {
                loop {
                    outward(&mut first);
                }
            });
            loop {
                inward(&mut second);
            }
        })
    }
    tap.set_nonblocking(true)?;
    socket.set_nonblocking(true)?;
    loop {
        let mut both = [PollFd::new(&tap, PollFlags::IN), PollFd::new(&socket, PollFlags::IN)];
        poll(&mut both, None)?;
        if !both[0].revents().is_empty() {
            outward(&mut first);
        }
        if !both[1].revents().is_empty() {
            inward(&mut second);
        }
    }
}
