//! The UDP socket: batched, segmented, and set up so that the ICRC can be computed.

#![allow(unsafe_code)]

use std::io;
use std::mem::zeroed;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, SocketAddrV6};
use std::os::fd::{AsFd, AsRawFd, BorrowedFd};
use std::ptr;
use std::sync::Mutex;
use std::sync::atomic::{AtomicBool, Ordering};

use arrayvec::ArrayVec;
use libc::{
    IPPROTO_IP, IPPROTO_IPV6, IPPROTO_UDP, c_int, c_long, iovec, mmsghdr, msghdr, sockaddr_in,
    sockaddr_in6,
};
use rustix::net::{SendFlags, sendto};
use socket2::{Domain, Type};

use crate::host::canonical;
use crate::log;
use crate::provider::soft::link::cmsg::{self, Control, append, counted, find};
use crate::provider::soft::link::{PollMode, Polled};
use crate::sync::lock;
use crate::transport::{Arrival, Flow, GsoGroup, SendBatch, SocketBuffers};

/// The buffer that is asked for in each direction. The kernel caps it at `net.core.rmem_max` and
/// `wmem_max`.
const BUFFER_WANTED: usize = 4 << 20;
/// Linux's default, for a kernel that does not say what it granted.
const BUFFER_ASSUMED: usize = 212_992;
/// Each slot of a batch takes one datagram, or up to 64 KiB of them that the kernel merged (GRO).
const SLOTS: usize = 16;
const SLOT_LEN: usize = 64 * 1024;
/// One read takes about this many bytes at most, so that they are still in the cache when they are
/// checked and placed, and when the application gets them.
const READ_LEN: usize = 192 * 1024;

/// Which other sockets may have the same port.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Sharing {
    Exclusive,
    /// Those that are [shared](Socket::set_shared) too.
    Shared,
    /// This user's that are [grouped](Socket::set_grouped) too, and older ones that are shared.
    Grouped,
}

pub(super) struct Socket {
    socket: socket2::Socket,
    pub address: SocketAddr,
    /// The sizes that the kernel granted.
    pub buffers: SocketBuffers,
    pub has_gso: bool,
    /// A call has failed in a way that suggests entries in the error queue.
    pub may_have_errors: AtomicBool,
    /// This is held while the socket is set to fragment.
    fragmenting: Mutex<()>,
    /// The right to read the socket. It guards no state, and only orders the reads.
    pub reading: Mutex<()>,
}

/// The buffers that one `recvmmsg` fills.
pub(super) struct ReceiveBatch {
    bytes: Vec<u8>,
    /// These are set up once, since most polls find nothing. Each points to its parts and its slot.
    messages: Vec<mmsghdr>,
    _parts: Vec<(sockaddr_in6, iovec, Control)>,
    datagrams: ArrayVec<Received, SLOTS>,
    /// How many datagrams like the last one make [`READ_LEN`].
    fitting: usize,
}

// SAFETY: the pointers are into the batch's own vectors, whose elements never move.
unsafe impl Send for ReceiveBatch {}

struct Received {
    flow: Flow,
    len: usize,
    segment_len: usize,
    timestamp: Option<u64>,
}

impl ReceiveBatch {
    pub fn new() -> Self {
        let mut bytes = vec![0; SLOTS * SLOT_LEN];
        let start: *mut u8 = bytes.as_mut_ptr();
        let parts = (0..SLOTS).map(|index| {
            let data =
                iovec { iov_base: start.wrapping_add(index * SLOT_LEN).cast(), iov_len: SLOT_LEN };
            // SAFETY: all zeros is a valid address.
            (unsafe { zeroed() }, data, [0; _])
        });
        let mut _parts: Vec<_> = parts.collect();
        let messages =
            _parts.iter_mut().map(|(name, data, control)| message(name, data, control)).collect();
        Self { bytes, messages, _parts, datagrams: ArrayVec::new(), fitting: SLOTS }
    }

    pub fn is_empty(&self) -> bool {
        self.datagrams.is_empty()
    }

    /// How many bytes were received.
    pub fn len(&self) -> usize {
        self.datagrams.iter().map(|datagram| datagram.len).sum()
    }

    #[inline]
    pub fn packets(&self) -> impl Iterator<Item = (Arrival<'_>, &[u8])> {
        // This is `flat_map` over `chunks` written out, which compiles to far less.
        let (mut slot, mut position) = (0, 0);
        std::iter::from_fn(move || {
            loop {
                let &Received { ref flow, len, segment_len, timestamp } =
                    self.datagrams.get(slot)?;
                let start = position * segment_len;
                if start < len {
                    let packet =
                        &self.bytes[slot * SLOT_LEN + start..][..segment_len.min(len - start)];
                    let arrival = Arrival { flow, position: position as u16, timestamp };
                    position += 1;
                    return Some((arrival, packet));
                }
                (slot, position) = (slot + 1, 0);
            }
        })
    }
}

impl Socket {
    pub fn bind(address: SocketAddr, sharing: Sharing) -> io::Result<Self> {
        let socket =
            socket2::Socket::new(Domain::for_address(address), Type::DGRAM.nonblocking(), None)?;
        let _ = socket.set_recv_buffer_size(BUFFER_WANTED);
        let _ = socket.set_send_buffer_size(BUFFER_WANTED);
        let buffers = SocketBuffers {
            send: socket.send_buffer_size().unwrap_or(BUFFER_ASSUMED),
            receive: socket.recv_buffer_size().unwrap_or(BUFFER_ASSUMED),
        };
        let (has_gso, may_have_errors, fragmenting, reading) = Default::default();
        let mut this =
            Self { socket, address, buffers, has_gso, may_have_errors, fragmenting, reading };
        // The ICRC covers the address that a packet was sent to, which must therefore be known.
        match address.ip() {
            ip if !ip.is_unspecified() => {}
            IpAddr::V4(_) => this.set(IPPROTO_IP, libc::IP_PKTINFO, 1)?,
            IpAddr::V6(_) => this.set(IPPROTO_IPV6, libc::IPV6_RECVPKTINFO, 1)?,
        }
        // Unconnected and never fragmenting, the socket sends predictable IPv4 identifications.
        this.set_fragmenting(false);
        // Unconnected, it hears of a closed port only through the error queue.
        this.set_if_present(IPPROTO_IP, libc::IP_RECVERR, 1);
        if address.is_ipv6() {
            this.set_if_present(IPPROTO_IPV6, libc::IPV6_RECVERR, 1);
            // Standard peers send no UDP checksum, which IPv6 otherwise insists on.
            this.set_if_present(IPPROTO_UDP, libc::UDP_NO_CHECK6_RX, 1);
        }
        this.set_if_present(IPPROTO_UDP, libc::UDP_GRO, 1);
        // gVisor accepts options that it does not have, but then cannot read them back.
        this.has_gso = cmsg::get::<c_int>(&this.socket, IPPROTO_UDP, libc::UDP_SEGMENT).is_ok();
        if sharing != Sharing::Exclusive {
            this.set_shared(true)?;
        }
        if sharing == Sharing::Grouped {
            this.set_grouped(true)?;
        }
        this.socket.bind(&address.into())?;
        if sharing == Sharing::Grouped {
            this.set_shared(false)?;
        }
        this.address = this.socket.local_addr()?.as_socket().unwrap_or(address);
        Ok(this)
    }

    /// Whether another socket that asks to may bind the same address.
    pub fn set_shared(&self, is_shared: bool) -> io::Result<()> {
        self.socket.set_reuse_address(is_shared)
    }

    /// Whether the socket shares out its packets among others that ask for the same.
    pub fn set_grouped(&self, is_grouped: bool) -> io::Result<()> {
        self.socket.set_reuse_port(is_grouped)
    }

    /// Has each packet for this socket's group go to the member whose index is the byte at `offset`
    /// in its payload, masked with `mask`. Members count from 0 in the order in which they were bound.
    pub fn steer_by(&self, offset: usize, mask: u8) -> io::Result<()> {
        use libc::{BPF_A, BPF_ABS, BPF_ALU, BPF_AND, BPF_B, BPF_K, BPF_LD, BPF_RET};
        let mut instructions = [
            (BPF_LD | BPF_B | BPF_ABS, offset as u32),
            (BPF_ALU | BPF_AND | BPF_K, mask.into()),
            (BPF_RET | BPF_A, 0),
        ]
        .map(|(code, k)| libc::sock_filter { code: code as u16, jt: 0, jf: 0, k });
        let program =
            libc::sock_fprog { len: instructions.len() as u16, filter: instructions.as_mut_ptr() };
        let (socket, len) = (self.socket.as_raw_fd(), size_of_val(&program) as libc::socklen_t);
        let (level, name) = (libc::SOL_SOCKET, libc::SO_ATTACH_REUSEPORT_CBPF);
        // SAFETY: the program and its instructions are as long as they are said to be, and the kernel
        // copies them during the call.
        counted(unsafe { libc::setsockopt(socket, level, name, (&raw const program).cast(), len) })
            .map(drop)
    }

    /// Drops the packets that are waiting, and at most as many as the socket can hold.
    pub fn discard_received(&self) {
        const LEAST_COST: usize = 256;
        (0..self.buffers.receive / LEAST_COST).all(|_| self.socket.recv(&mut []).is_ok());
    }

    /// From now on the socket gets the packets from `remote`, even if others have its address too.
    pub fn connect(&self, remote: SocketAddr) -> io::Result<()> {
        self.socket.connect(&remote.into())
    }

    /// Sets an option that only makes things faster, or tells of failures sooner. Sandboxes lack some.
    fn set_if_present(&self, level: c_int, name: c_int, value: c_int) {
        if let Err(error) = self.set(level, name, value) {
            log::debug!(level, name, %error, "a socket option is missing");
        }
    }

    fn set_fragmenting(&self, is_allowed: bool) {
        let mode = if is_allowed { libc::IP_PMTUDISC_WANT } else { libc::IP_PMTUDISC_DO };
        self.set_if_present(IPPROTO_IP, libc::IP_MTU_DISCOVER, mode);
        if self.address.is_ipv6() {
            self.set_if_present(IPPROTO_IPV6, libc::IPV6_MTU_DISCOVER, mode);
        }
    }

    /// How much of the send buffer holds packets that have not left the host. Zero if unknown.
    pub fn queued_bytes(&self) -> usize {
        let mut bytes: c_int = 0;
        // SAFETY: this request, which is also called SIOCOUTQ, writes one integer.
        unsafe { libc::ioctl(self.socket.as_raw_fd(), libc::TIOCOUTQ, &raw mut bytes) };
        bytes.try_into().unwrap_or(0)
    }

    fn set(&self, level: c_int, name: c_int, value: c_int) -> io::Result<()> {
        cmsg::set(&self.socket, level, name, value)
    }

    pub fn enable_timestamps(&self) -> io::Result<()> {
        self.set(libc::SOL_SOCKET, libc::SO_TIMESTAMPNS, 1)
    }

    /// Sends groups, whose bytes are in `bytes`, and returns how many went.
    pub fn send(&self, groups: &[GsoGroup], bytes: &[u8]) -> io::Result<usize> {
        let may_fragment = groups.first().is_some_and(|group| group.flow.may_fragment);
        let alike = groups.iter().take_while(|group| group.flow.may_fragment == may_fragment);
        let groups = &groups[..alike.count()];
        if !may_fragment {
            return self.send_as_set(groups, bytes);
        }
        // IPv4 has no way to allow fragments for one send. What other threads send meanwhile gets
        // another identification, which embedded peers accept.
        let _fragmenting = lock(&self.fragmenting);
        self.set_fragmenting(true);
        let sent = self.send_as_set(groups, bytes);
        self.set_fragmenting(false);
        sent
    }

    fn send_as_set(&self, groups: &[GsoGroup], bytes: &[u8]) -> io::Result<usize> {
        // The kernel takes a plain datagram sooner without a message header to copy and parse.
        if let [group] = groups
            && self.needs_no_control(group)
        {
            let (packet, flags) = (&bytes[group.bytes.clone()], SendFlags::empty());
            return Ok(sendto(&self.socket, packet, flags, &group.flow.remote).map(|_| 1)?);
        }
        let mut parts =
            ArrayVec::<(sockaddr_in6, iovec, Control), { SendBatch::MAX_GROUPS }>::new();
        for group in groups.iter().take(parts.capacity()) {
            let data = &bytes[group.bytes.clone()];
            let data = iovec { iov_base: data.as_ptr().cast_mut().cast(), iov_len: data.len() };
            parts.push((self.name_of(group.flow.remote), data, [0; _]));
        }
        let mut messages = ArrayVec::<mmsghdr, { SendBatch::MAX_GROUPS }>::new();
        for (group, (name, data, control)) in groups.iter().zip(&mut parts) {
            let mut message = message(name, data, control);
            message.msg_hdr.msg_controllen = 0;
            // SAFETY: the control buffer is aligned, and has room for all three messages.
            unsafe { self.describe(&mut message.msg_hdr, group) };
            messages.push(message);
        }
        // SAFETY: each message points into `parts` and `bytes`, which outlive the call.
        unsafe { self.transfer([libc::SYS_sendmsg, libc::SYS_sendmmsg], &mut messages) }
    }

    /// Whether [`describe`](Self::describe) would add nothing, and the address needs no conversion.
    #[inline]
    fn needs_no_control(&self, GsoGroup { flow, bytes, segment_len, .. }: &GsoGroup) -> bool {
        bytes.len() <= *segment_len
            && flow.traffic_class == 0
            && !self.address.ip().is_unspecified()
            && self.address.is_ipv4() == flow.remote.is_ipv4()
    }

    /// Sends or receives with the first of `calls` if there is one message, which is quicker, and
    /// otherwise with the second. Returns how many messages it transferred. The C library's wrappers
    /// are left out, since each takes two atomic steps to let its thread be cancelled.
    ///
    /// # Safety
    ///
    /// The calls must be `sendmsg` and `sendmmsg`, or their counterparts that receive. Each message
    /// must point to as much memory as it says.
    #[inline]
    unsafe fn transfer(
        &self,
        [one, many]: [c_long; 2],
        messages: &mut [mmsghdr],
    ) -> io::Result<usize> {
        let (socket, none) = (c_long::from(self.socket.as_raw_fd()), 0 as c_long);
        // SAFETY: the caller's promise. The last arguments are no flags and no timeout.
        unsafe {
            if let [message] = messages {
                let len = counted(libc::syscall(one, socket, &raw mut message.msg_hdr, none))?;
                message.msg_len = len as u32;
                return Ok(1);
            }
            counted(libc::syscall(many, socket, messages.as_mut_ptr(), messages.len(), none, none))
        }
    }

    /// # Safety
    ///
    /// The message must point to a whole [`Control`], of which it uses none yet.
    unsafe fn describe(&self, message: &mut msghdr, group: &GsoGroup) {
        // SAFETY: the messages take at most 24 + 24 + 40 bytes, and the zeroed structs are integers.
        unsafe {
            if group.bytes.len() > group.segment_len {
                append(message, IPPROTO_UDP, libc::UDP_SEGMENT, group.segment_len as u16);
            }
            // Connections share the socket, so each send names its own class.
            match (c_int::from(group.flow.traffic_class), group.flow.remote) {
                (0, _) => {}
                (class, SocketAddr::V4(_)) => append(message, IPPROTO_IP, libc::IP_TOS, class),
                (class, SocketAddr::V6(_)) => {
                    append(message, IPPROTO_IPV6, libc::IPV6_TCLASS, class)
                }
            }
            // The ICRC covers the source address, so the kernel must not choose it.
            match group.flow.local.ip() {
                _ if !self.address.ip().is_unspecified() => {}
                IpAddr::V4(source) => {
                    let ipi_spec_dst = libc::in_addr { s_addr: source.to_bits().to_be() };
                    append(
                        message,
                        IPPROTO_IP,
                        libc::IP_PKTINFO,
                        libc::in_pktinfo { ipi_spec_dst, ..zeroed() },
                    );
                }
                IpAddr::V6(source) => {
                    let ipi6_addr = libc::in6_addr { s6_addr: source.octets() };
                    append(
                        message,
                        IPPROTO_IPV6,
                        libc::IPV6_PKTINFO,
                        libc::in6_pktinfo { ipi6_addr, ..zeroed() },
                    );
                }
            }
        }
    }

    /// Refills the batch.
    pub fn receive(&self, batch: &mut ReceiveBatch, mode: PollMode) -> Polled {
        // The first packet after an empty poll usually comes alone. Asking for more would delay it,
        // because the kernel would look for a second before returning.
        let slots = if mode == PollMode::Busy && batch.is_empty() { 1 } else { batch.fitting };
        batch.datagrams.clear();
        let offered = &mut batch.messages[..slots];
        // SAFETY: each message points to as much of the batch as it says.
        let count = match unsafe { self.transfer([libc::SYS_recvmsg, libc::SYS_recvmmsg], offered) }
        {
            Ok(count) => count,
            Err(error) if error.kind() == io::ErrorKind::WouldBlock => return Polled::Nothing,
            // Any other error stands for an entry in the error queue. Packets may still be waiting.
            Err(_) => {
                self.may_have_errors.store(true, Ordering::Relaxed);
                return Polled::Partly;
            }
        };
        for message in batch.messages.iter_mut().take(count) {
            let (len, message) = ((message.msg_len as usize).min(SLOT_LEN), &mut message.msg_hdr);
            // SAFETY: the kernel has filled the message in, and each kind is read as its type.
            let (remote, segment, destination) = unsafe {
                let v4 = find::<libc::in_pktinfo>(message, IPPROTO_IP, libc::IP_PKTINFO)
                    .map(|info| Ipv4Addr::from(u32::from_be(info.ipi_addr.s_addr)).into());
                let v6 = find::<libc::in6_pktinfo>(message, IPPROTO_IPV6, libc::IPV6_PKTINFO)
                    .map(|info| Ipv6Addr::from(info.ipi6_addr.s6_addr).to_canonical());
                (sender(message), find::<c_int>(message, IPPROTO_UDP, libc::UDP_GRO), v4.or(v6))
            };
            let local =
                destination.map_or(self.address, |ip| SocketAddr::new(ip, self.address.port()));
            let segment_len = segment.map_or(len, |len| len as usize).max(1);
            // SAFETY: the kernel has filled the message in.
            let timestamp = unsafe { cmsg::arrival_time(message) };
            (message.msg_namelen, message.msg_controllen) =
                (size_of::<sockaddr_in6>() as _, size_of::<Control>() as _);
            batch.datagrams.push(Received {
                flow: Flow::new(local, remote),
                len,
                segment_len,
                timestamp,
            });
        }
        let last_len = batch.datagrams.last().map_or(0, |last| last.len);
        batch.fitting = READ_LEN / last_len.max(READ_LEN / SLOTS);
        if count == slots { Polled::Partly } else { Polled::Everything }
    }

    /// The next entry of the error queue: where a packet was going, and why it did not get there.
    pub fn next_error(&self) -> Option<(SocketAddr, i32)> {
        let (mut name, mut control) = (self.name_of(self.address), [0; _]);
        let mut data = iovec { iov_base: ptr::null_mut(), iov_len: 0 };
        let mut message = message(&mut name, &mut data, &mut control).msg_hdr;
        // SAFETY: the message points to locals. After success the kernel has filled it in, and
        // both kinds of control message start with this struct.
        unsafe {
            if libc::recvmsg(self.socket.as_raw_fd(), &mut message, libc::MSG_ERRQUEUE) < 0 {
                return None;
            }
            let report = find::<libc::sock_extended_err>(&message, IPPROTO_IP, libc::IP_RECVERR)
                .or_else(|| find(&message, IPPROTO_IPV6, libc::IPV6_RECVERR));
            let code = report.map_or(0, |report| report.ee_errno as i32);
            Some((sender(&message), code))
        }
    }

    /// Converts `address` to the socket's family. A `sockaddr_in` is shorter, and fills the start.
    fn name_of(&self, address: SocketAddr) -> sockaddr_in6 {
        let (port, ip) = (address.port().to_be(), crate::address::Gid::from(address.ip()).octets());
        let (family, flowinfo, scope) = match (self.address, address) {
            // `sockaddr_in` has its address where `sockaddr_in6` has its flow information.
            (SocketAddr::V4(_), SocketAddr::V4(v4)) => {
                (libc::AF_INET, v4.ip().to_bits().to_be(), 0)
            }
            (_, SocketAddr::V4(_)) => (libc::AF_INET6, 0, 0),
            (_, SocketAddr::V6(v6)) => (libc::AF_INET6, 0, v6.scope_id()),
        };
        sockaddr_in6 {
            sin6_family: family as libc::sa_family_t,
            sin6_port: port,
            sin6_flowinfo: flowinfo,
            sin6_addr: libc::in6_addr { s6_addr: ip },
            sin6_scope_id: scope,
        }
    }
}

const _: () = assert!(
    std::mem::offset_of!(sockaddr_in, sin_addr)
        == std::mem::offset_of!(sockaddr_in6, sin6_flowinfo)
);

impl AsFd for Socket {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.socket.as_fd()
    }
}

fn message(name: &mut sockaddr_in6, data: &mut iovec, control: &mut Control) -> mmsghdr {
    // SAFETY: all zeros is a valid, empty message.
    let mut message: mmsghdr = unsafe { zeroed() };
    let header = &mut message.msg_hdr;
    (header.msg_name, header.msg_namelen) =
        (ptr::from_mut(name).cast(), size_of::<sockaddr_in6>() as _);
    (header.msg_iov, header.msg_iovlen) = (data, 1);
    (header.msg_control, header.msg_controllen) =
        (control.as_mut_ptr().cast(), size_of::<Control>() as _);
    message
}

/// # Safety
///
/// The message's name must be a live `sockaddr_in6`.
unsafe fn sender(message: &msghdr) -> SocketAddr {
    // SAFETY: the caller's promise.
    let name = unsafe { message.msg_name.cast::<sockaddr_in6>().read() };
    let port = u16::from_be(name.sin6_port);
    if c_int::from(name.sin6_family) == libc::AF_INET {
        return (Ipv4Addr::from(u32::from_be(name.sin6_flowinfo)), port).into();
    }
    canonical(SocketAddrV6::new(name.sin6_addr.s6_addr.into(), port, 0, name.sin6_scope_id).into())
}
