//! A routing netlink socket. Attributes are left unparsed, so that a change in one of the many that
//! we do not need cannot make a whole reply unreadable.

use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use netlink_packet_core::{
    DefaultMessage, DefaultNla, Emitable, NLM_F_REQUEST, NetlinkMessage, NetlinkPayload, Nla,
    NlasIterator,
};
use rustix::io::Errno;
use rustix::net::netlink::SocketAddrNetlink;
use rustix::net::{self, AddressFamily, RecvFlags, SendFlags, SocketFlags, SocketType};
use zerocopy::{FromBytes, Immutable, IntoBytes};

/// A buffer size that holds the description of any one link, route or neighbour.
const REPLY_LEN: usize = 32 << 10;

#[derive(Debug)]
pub(super) struct Netlink(OwnedFd);

impl Netlink {
    /// Opens a socket that receives the notifications of the multicast groups in the mask `groups`.
    pub fn open(groups: u32) -> io::Result<Self> {
        let flags = SocketFlags::CLOEXEC | SocketFlags::NONBLOCK;
        let socket = net::socket_with(AddressFamily::NETLINK, SocketType::RAW, flags, None)?;
        net::bind(&socket, &SocketAddrNetlink::new(0, groups))?;
        Ok(Self(socket))
    }

    /// Requests one object, and returns its header and its attributes. The kernel queues its reply
    /// during the `send`, so reading it never has to wait.
    pub fn get<H: FromBytes + IntoBytes + Immutable>(
        &self,
        kind: u16,
        header: &H,
        attributes: &[(u16, &[u8])],
    ) -> io::Result<(H, Vec<u8>)> {
        let mut payload = header.as_bytes().to_vec();
        for &(kind, value) in attributes {
            Nla::emit(&DefaultNla::new(kind, value.to_vec()), &mut payload)
                .map_err(io::Error::other)?;
        }
        let mut request = NetlinkMessage::from(DefaultMessage::new(kind, payload));
        request.header.flags = NLM_F_REQUEST;
        let mut bytes = Vec::new();
        request.emit(&mut bytes).map_err(io::Error::other)?;
        net::send(&self.0, &bytes, SendFlags::empty())?;

        bytes.resize(REPLY_LEN, 0);
        let (len, _) = net::recv(&self.0, &mut bytes[..], RecvFlags::empty())?;
        let reply = NetlinkMessage::<DefaultMessage>::deserialize(&bytes[..len]);
        let object = match reply.map_err(io::Error::other)?.payload {
            NetlinkPayload::Error(error) => return Err(error.to_io()),
            NetlinkPayload::InnerMessage(object) => H::read_from_prefix(object.payload())
                .ok()
                .map(|(header, attributes)| (header, attributes.to_vec())),
            _ => None,
        };
        object.ok_or_else(|| io::Error::other("the kernel's reply is malformed"))
    }

    /// Throws away the notifications that are waiting.
    pub fn discard(&self) -> io::Result<()> {
        loop {
            match net::recv(&self.0, &mut [0; 1], RecvFlags::empty()) {
                Ok(_) | Err(Errno::NOBUFS) => {}
                Err(Errno::AGAIN) => return Ok(()),
                Err(error) => return Err(error.into()),
            }
        }
    }
}

impl AsFd for Netlink {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

/// The value of the first attribute of `kind`.
pub(super) fn attribute(attributes: &[u8], kind: u16) -> Option<&[u8]> {
    NlasIterator::new(attributes).ok()?.find(|nla| nla.kind_bare() == kind).map(|nla| nla.value())
}
