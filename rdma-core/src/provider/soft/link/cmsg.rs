//! Socket options and control messages.

#![allow(unsafe_code)]

use std::io;
use std::os::fd::AsRawFd;

use libc::{c_int, msghdr};
use zerocopy::FromBytes;

/// Room for a packet's control messages, aligned as they must be.
pub(crate) type Control = [u64; 16];

pub(crate) fn counted(result: impl TryInto<usize>) -> io::Result<usize> {
    result.try_into().map_err(|_| io::Error::last_os_error())
}

/// `value` must hold no pointer.
pub(crate) fn set<T>(socket: &impl AsRawFd, level: c_int, name: c_int, value: T) -> io::Result<()> {
    let (socket, len) = (socket.as_raw_fd(), size_of::<T>() as libc::socklen_t);
    // SAFETY: the value is as long as it is said to be, and outlives the call.
    counted(unsafe { libc::setsockopt(socket, level, name, (&raw const value).cast(), len) })
        .map(drop)
}

pub(crate) fn get<T: FromBytes>(socket: &impl AsRawFd, level: c_int, name: c_int) -> io::Result<T> {
    let (mut value, mut len) = (T::new_zeroed(), size_of::<T>() as libc::socklen_t);
    // SAFETY: the value is as long as it is said to be, and any bytes are a valid `T`.
    counted(unsafe {
        libc::getsockopt(socket.as_raw_fd(), level, name, (&raw mut value).cast(), &raw mut len)
    })?;
    Ok(value)
}

/// The user at the other end of a Unix socket. rustix's call for this takes the peer's process id
/// to be non-zero, which it is not when the peer is in another PID namespace.
pub(super) fn peer_user(socket: &impl AsRawFd) -> io::Result<u32> {
    let [_process, user, _group]: [u32; 3] = get(socket, libc::SOL_SOCKET, libc::SO_PEERCRED)?;
    Ok(user)
}

/// When the kernel got the packet, in nanoseconds of the real-time clock.
///
/// # Safety
///
/// The kernel must have filled the message in.
pub(crate) unsafe fn arrival_time(message: &msghdr) -> Option<u64> {
    // SAFETY: the caller's promise, and a timespec is integers.
    let time = unsafe { find::<libc::timespec>(message, libc::SOL_SOCKET, libc::SO_TIMESTAMPNS) }?;
    Some((time.tv_sec as u64).wrapping_mul(1_000_000_000).wrapping_add(time.tv_nsec as u64))
}

/// # Safety
///
/// The message's control buffer must be aligned, and have room for `value` after what it holds.
pub(crate) unsafe fn append<T>(message: &mut msghdr, level: c_int, kind: c_int, value: T) {
    // SAFETY: the caller's promise; each message's space keeps the next one aligned.
    unsafe {
        let header =
            message.msg_control.byte_add(message.msg_controllen as _).cast::<libc::cmsghdr>();
        ((*header).cmsg_level, (*header).cmsg_type) = (level, kind);
        (*header).cmsg_len = libc::CMSG_LEN(size_of::<T>() as u32) as _;
        libc::CMSG_DATA(header).cast::<T>().write_unaligned(value);
        message.msg_controllen += libc::CMSG_SPACE(size_of::<T>() as u32) as usize;
    }
}

/// # Safety
///
/// The kernel must have filled the message in, and any bytes must be a valid `T`.
pub(crate) unsafe fn find<T>(message: &msghdr, level: c_int, kind: c_int) -> Option<T> {
    // SAFETY: the macros stay within what the kernel wrote, and the length is checked.
    unsafe {
        let first = libc::CMSG_FIRSTHDR(message);
        let next = |&header: &*mut libc::cmsghdr| {
            Some(libc::CMSG_NXTHDR(message, header)).filter(|next| !next.is_null())
        };
        std::iter::successors(Some(first).filter(|first| !first.is_null()), next)
            .find(|&header| ((*header).cmsg_level, (*header).cmsg_type) == (level, kind))
            .filter(|&header| (*header).cmsg_len >= libc::CMSG_LEN(size_of::<T>() as u32) as _)
            .map(|header| libc::CMSG_DATA(header).cast::<T>().read_unaligned())
    }
}
