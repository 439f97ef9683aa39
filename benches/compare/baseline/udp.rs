//! The floor: bare UDP sockets that make the embedded provider's copies and CRCs, with
//! segmentation offload, equal segments and no protocol. The receiver spins.

use std::io;
use std::net::UdpSocket;
use std::os::fd::AsRawFd;
use std::time::{Duration, Instant};

use super::{Arguments, Meter};

const MTU: usize = 4096;
const HEADER: [u8; 12] = [0; 12];
const OVERHEAD: usize = HEADER.len() + 4;
const LONGEST_SEND: usize = 65_507;
/// There is no goodbye that could not be lost.
const SILENCE: Duration = Duration::from_millis(200);

struct End {
    socket: UdpSocket,
    /// The payload of one packet.
    piece: usize,
    packets: Vec<u8>,
}

pub fn run(arguments: &Arguments) -> io::Result<()> {
    let &Arguments { address, listen, echo, size, batch, depth, .. } = arguments;
    let socket = UdpSocket::bind((address.ip(), if listen { address.port() } else { 0 }))?;
    let mut end = End { socket, piece: size.min(MTU), packets: Vec::with_capacity(64 * 1024) };
    end.set(libc::SOL_SOCKET, libc::SO_RCVBUF, 4 << 20)?;
    end.set(libc::SOL_UDP, libc::UDP_GRO, 1)?;
    end.set(libc::SOL_UDP, libc::UDP_SEGMENT, (end.piece + OVERHEAD) as i32)?;
    let mut peer = address;
    if listen {
        eprintln!("listening on {}", end.socket.local_addr()?);
        peer = end.socket.peek_from(&mut [])?.1;
    }
    end.socket.set_nonblocking(true)?;

    let (mut target, mut incoming, mut meter) =
        (vec![0; size], vec![0; 64 * 1024], Meter::new(arguments));
    let mut offset = 0;
    let mut receive =
        |end: &End, target: &mut [u8]| end.receive(&mut incoming, target, &mut offset);
    if listen {
        while let Some(len) = receive(&end, &mut target) {
            match echo {
                true => end.send(&target, peer)?,
                false => _ = meter.count(len as f64 / size as f64),
            }
        }
    } else {
        // Full sends, whatever the size of a message.
        let step = if size < MTU { size * batch } else { LONGEST_SEND / (MTU + OVERHEAD) * MTU };
        let source = vec![0x5a; (size * batch * depth).next_multiple_of(step)];
        for message in source.chunks(if echo { size } else { step }).cycle() {
            end.send(message, peer)?;
            if echo {
                receive(&end, &mut target).ok_or(io::ErrorKind::TimedOut)?;
            }
            if !meter.count(1.0) {
                break;
            }
        }
    }
    if listen != echo {
        meter.print();
    }
    Ok(())
}

impl End {
    #[allow(unsafe_code)]
    fn set(&self, level: i32, name: i32, value: i32) -> io::Result<()> {
        // SAFETY: the value is as long as it is said to be.
        let code = unsafe {
            libc::setsockopt(self.socket.as_raw_fd(), level, name, (&raw const value).cast(), 4)
        };
        if code == 0 { Ok(()) } else { Err(io::Error::last_os_error()) }
    }

    fn send(&mut self, bytes: &[u8], peer: std::net::SocketAddr) -> io::Result<()> {
        self.packets.clear();
        for payload in bytes.chunks(self.piece) {
            let start = self.packets.len();
            self.packets.extend_from_slice(&HEADER);
            self.packets.extend_from_slice(payload);
            self.packets.extend(crc32fast::hash(&self.packets[start..]).to_le_bytes());
        }
        self.socket.send_to(&self.packets, peer).map(drop)
    }

    /// How many bytes of payload came, unless the sender has fallen silent.
    fn receive(&self, incoming: &mut [u8], target: &mut [u8], offset: &mut usize) -> Option<usize> {
        let since = Instant::now();
        let len = loop {
            match self.socket.recv(incoming) {
                Ok(len) => break len,
                Err(_) if since.elapsed() > SILENCE => return None,
                Err(_) => {}
            }
        };
        let take = |packet: &[u8]| {
            let (packet, crc) = packet.split_last_chunk().expect("a whole packet");
            assert_eq!(crc32fast::hash(packet).to_le_bytes(), *crc);
            target[*offset..][..self.piece].copy_from_slice(&packet[HEADER.len()..]);
            *offset = if *offset + self.piece < target.len() { *offset + self.piece } else { 0 };
            self.piece
        };
        Some(incoming[..len].chunks(self.piece + OVERHEAD).map(take).sum())
    }
}
