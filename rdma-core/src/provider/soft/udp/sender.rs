//! Gives a batch to the socket, and sorts out the ways in which that fails.

use std::io;
use std::net::SocketAddr;
use std::sync::atomic::Ordering::Relaxed;

use super::socket::Socket;
use crate::log;
use crate::transport::{GsoGroup, SendBatch};

/// A send fails once for each error that the socket has queued, whichever peer that is about.
const SEND_TRIES: usize = 4;

/// Empties the batch, unless the socket's buffer fills up. Then the rest stays, to be sent later. A
/// packet that cannot be sent for another reason is lost like any other, and `undeliverable` is told.
#[inline]
pub(super) fn send(
    socket: &Socket,
    batch: &mut SendBatch,
    undeliverable: impl Fn(SocketAddr, i32),
) {
    let (mut next, mut tries) = (0, 0);
    while let Some(group) = batch.groups.get(next) {
        (next, tries) = match socket.send(&batch.groups[next..], &batch.bytes) {
            Ok(count) => (next + count, 0),
            Err(error) if error.kind() == io::ErrorKind::WouldBlock => {
                batch.groups.drain(..next);
                return;
            }
            // The interface's queue has dropped the packet, as a router's would.
            Err(error) if error.raw_os_error() == Some(libc::ENOBUFS) => (next + 1, 0),
            Err(_) if tries + 1 < SEND_TRIES => (next, tries + 1),
            Err(error) => {
                log::trace!(remote = %group.flow.remote, %error, "cannot send");
                let is_segmented = group.bytes.len() > group.segment_len;
                match error.raw_os_error().unwrap_or(0) {
                    libc::EINVAL if is_segmented => match send_first(socket, group, &batch.bytes) {
                        Ok(_) => batch.has_gso = false,
                        Err(error) if error.raw_os_error() == Some(libc::EMSGSIZE) => {
                            undeliverable(group.flow.remote, libc::EMSGSIZE)
                        }
                        Err(_) => {}
                    },
                    // Some routes and devices cannot segment.
                    libc::EIO if is_segmented => batch.has_gso = false,
                    // This comes from the error queue, and may be about any peer.
                    libc::ECONNREFUSED => {}
                    errno => undeliverable(group.flow.remote, errno),
                }
                (next + 1, 0)
            }
        };
        if next < batch.groups.len() {
            socket.may_have_errors.store(true, Relaxed);
        }
    }
    batch.clear();
}

/// A segmented send is also called invalid if its route is a black hole, and by older kernels if its
/// packets exceed the path's MTU. Sending the first one alone tells whether segmenting is the reason.
#[cold]
fn send_first(socket: &Socket, group: &GsoGroup, bytes: &[u8]) -> io::Result<usize> {
    let first =
        GsoGroup { bytes: group.bytes.start..group.bytes.start + group.segment_len, ..*group };
    socket.send(&[first], bytes)
}
