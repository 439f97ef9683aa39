//! A packet socket: whole frames of one interface, whose outer tag the kernel has taken off.

#![allow(unsafe_code)]

use std::io;
use std::mem::zeroed;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd};

use libc::{SOL_PACKET, c_int, sockaddr_ll};
use socket2::{Domain, SockFilter, Type};

use crate::address::Mac;
use crate::provider::soft::link::cmsg::{self, Control, counted, find};

/// The buffer that is asked for in each direction. The kernel caps it at
/// `net.core.rmem_max` and `wmem_max`.
const BUFFER_WANTED: usize = 4 << 20;
const ADDRESS_LEN: libc::socklen_t = size_of::<sockaddr_ll>() as _;
const DROP: SockFilter = SockFilter::new((libc::BPF_RET | libc::BPF_K) as u16, 0, 0, 0);
const TAKE: SockFilter = SockFilter::new((libc::BPF_RET | libc::BPF_K) as u16, 0, 0, u32::MAX);

pub(crate) struct PacketSocket {
    socket: socket2::Socket,
    interface: c_int,
}

pub(crate) struct Frame {
    /// The length without the tag. It is more than was copied if the frame did not fit.
    pub len: usize,
    /// The tag's EtherType and control information.
    pub tag: Option<(u16, u16)>,
    pub timestamp: Option<u64>,
}

impl PacketSocket {
    /// A socket that takes nothing until it is told what to [`accept`](Self::accept).
    pub fn bind(interface: u32) -> io::Result<Self> {
        let socket = socket2::Socket::new(Domain::PACKET, Type::RAW.nonblocking(), None)?;
        socket.set_recv_buffer_size(BUFFER_WANTED)?;
        socket.set_send_buffer_size(BUFFER_WANTED)?;
        socket.attach_filter(&[DROP])?;
        cmsg::set::<c_int>(&socket, SOL_PACKET, libc::PACKET_AUXDATA, 1)?;
        cmsg::set::<c_int>(&socket, libc::SOL_SOCKET, libc::SO_TIMESTAMPNS, 1)?;
        let (interface, mut len) = (interface as c_int, ADDRESS_LEN);
        // SAFETY: all zeros is a valid address, and both calls are told its length.
        let hardware = unsafe {
            let mut address = sockaddr_ll {
                sll_family: libc::AF_PACKET as u16,
                // A socket for one protocol gets frames only after their tag has been discarded.
                sll_protocol: (libc::ETH_P_ALL as u16).to_be(),
                sll_ifindex: interface,
                ..zeroed()
            };
            counted(libc::bind(socket.as_raw_fd(), (&raw const address).cast(), len))?;
            counted(libc::getsockname(socket.as_raw_fd(), (&raw mut address).cast(), &mut len))?;
            address.sll_hatype
        };
        if !matches!(hardware, libc::ARPHRD_ETHER | libc::ARPHRD_LOOPBACK) {
            return Err(io::Error::other("it does not carry Ethernet frames"));
        }
        // Binding to an interface that is down succeeds, but leaves an error on the socket.
        socket.take_error()?.map_or(Ok(Self { socket, interface }), Err)
    }

    /// Takes arriving frames for `destinations`, or all with `None`.
    pub fn accept(&self, destinations: Option<&[Mac]>) -> io::Result<()> {
        let load = |size, offset| {
            SockFilter::new((libc::BPF_LD | size | libc::BPF_ABS) as u16, 0, 0, offset)
        };
        let unless = |value, skip| {
            SockFilter::new((libc::BPF_JMP | libc::BPF_JEQ | libc::BPF_K) as u16, 0, skip, value)
        };
        let direction = load(libc::BPF_W, (libc::SKF_AD_OFF + libc::SKF_AD_PKTTYPE) as u32);
        let mut program = vec![direction, unless(libc::PACKET_OUTGOING.into(), 1), DROP];
        for mac in destinations.unwrap_or_default() {
            let [a, b, c, d, e, f] = mac.octets();
            program.extend([load(libc::BPF_W, 0), unless(u32::from_be_bytes([a, b, c, d]), 3)]);
            program.extend([
                load(libc::BPF_H, 4),
                unless(u16::from_be_bytes([e, f]).into(), 1),
                TAKE,
            ]);
            let kind = if mac.is_multicast() {
                libc::PACKET_MR_MULTICAST
            } else {
                libc::PACKET_MR_UNICAST
            };
            self.listen_for(kind, *mac)?;
        }
        if destinations.is_none() {
            self.listen_for(libc::PACKET_MR_PROMISC, Mac::BROADCAST)?;
        }
        program.push(if destinations.is_none() { TAKE } else { DROP });
        self.socket.attach_filter(&program)
    }

    /// Makes the interface's own address filter pass more frames, for as long as the socket lives.
    fn listen_for(&self, kind: c_int, mac: Mac) -> io::Result<()> {
        let mut mr_address = [0; 8];
        mr_address[..6].copy_from_slice(&mac.octets());
        let (mr_ifindex, mr_type) = (self.interface, kind as u16);
        let request = libc::packet_mreq { mr_ifindex, mr_type, mr_alen: 6, mr_address };
        cmsg::set(&self.socket, SOL_PACKET, libc::PACKET_ADD_MEMBERSHIP, request)
    }

    /// Joins a group of sockets that share frames by flow, or starts a new one. Returns its id.
    pub fn join_fanout(&self, group: Option<u16>) -> io::Result<u16> {
        let founding = if group.is_none() { libc::PACKET_FANOUT_FLAG_UNIQUEID } else { 0 };
        let mut value = (libc::PACKET_FANOUT_HASH | founding) << 16 | u32::from(group.unwrap_or(0));
        cmsg::set(&self.socket, SOL_PACKET, libc::PACKET_FANOUT, value)?;
        let (socket, mut len) = (self.socket.as_raw_fd(), size_of::<u32>() as libc::socklen_t);
        // SAFETY: the value is as long as it is said to be.
        counted(unsafe {
            libc::getsockopt(
                socket,
                SOL_PACKET,
                libc::PACKET_FANOUT,
                (&raw mut value).cast(),
                &mut len,
            )
        })?;
        Ok(value as u16)
    }

    pub fn send(&self, frame: &[u8]) -> io::Result<()> {
        self.socket.send(frame).map(drop)
    }

    pub fn receive(&self, bytes: &mut [u8]) -> io::Result<Frame> {
        let mut control: Control = [0; _];
        let mut data = libc::iovec { iov_base: bytes.as_mut_ptr().cast(), iov_len: bytes.len() };
        // SAFETY: all zeros is an empty message, which then points to locals and to `bytes`. After
        // success the kernel has filled it in, and the auxiliary data is integers.
        unsafe {
            let mut message: libc::msghdr = zeroed();
            (message.msg_iov, message.msg_iovlen) = (&mut data, 1);
            (message.msg_control, message.msg_controllen) =
                (control.as_mut_ptr().cast(), size_of::<Control>() as _);
            let len =
                counted(libc::recvmsg(self.socket.as_raw_fd(), &mut message, libc::MSG_TRUNC))?;
            let tag = find::<libc::tpacket_auxdata>(&message, SOL_PACKET, libc::PACKET_AUXDATA)
                .filter(|data| data.tp_status & libc::TP_STATUS_VLAN_VALID != 0)
                .map(|data| (data.tp_vlan_tpid, data.tp_vlan_tci));
            Ok(Frame { len, tag, timestamp: cmsg::arrival_time(&message) })
        }
    }
}

impl AsFd for PacketSocket {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.socket.as_fd()
    }
}
