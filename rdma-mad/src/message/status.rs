//! What a reply's status means (13.4.7, 15.2.3).

use super::{Class, Message};
use crate::error::{Error, ErrorKind};

const BUSY: u16 = 1;
const REDIRECT: u16 = 2;
/// The status bits of a directed-route SMP. Its top bit gives the direction instead.
const ROUTED_STATUS: u16 = 0x7fff;

pub(crate) enum ReplyStatus {
    Success,
    Busy,
    Redirect,
    Failure(Error),
}

impl ReplyStatus {
    pub fn of(reply: &Message) -> Self {
        let is_routed = reply.class().id == Class::DIRECTED_ROUTE.id;
        match reply.header().status.get() & if is_routed { ROUTED_STATUS } else { u16::MAX } {
            0 => Self::Success,
            status if status & BUSY != 0 => Self::Busy,
            status if status & REDIRECT != 0 && !reply.class().is_smp() => Self::Redirect,
            status => {
                let (kind, reason) = explain(status, reply.class());
                let message = format!("{reason} (status {status:#06x})");
                Self::Failure(Error::with_status(kind, message, status))
            }
        }
    }
}

fn explain(status: u16, class: Class) -> (ErrorKind, &'static str) {
    use ErrorKind::*;
    let sa_code = if class.is_sa() { status >> 8 } else { 0 };
    match (status >> 2 & 7, sa_code) {
        (1, _) => (Unsupported, "the responder does not support this class or version"),
        (2, _) => (Unsupported, "the responder does not support this method"),
        (3, _) => (Unsupported, "the responder does not support this attribute with this method"),
        (7, _) => (Rejected, "the responder finds a field invalid, such as a port that it lacks"),
        (_, 1) => (Rejected, "the subnet administrator is out of resources"),
        (_, 2) => (Rejected, "the subnet administrator finds the request invalid"),
        (_, 3) => (NoRecord, "no such record"),
        (_, 4) => (TooManyRecords, "too many records match; narrow the query"),
        (_, 5) => (Rejected, "the subnet administrator knows no such GID"),
        (_, 6) => (Rejected, "the subnet administrator needs more components to be set"),
        (_, 7) => (PermissionDenied, "the subnet administrator denies permission"),
        _ => (Rejected, "the responder refuses the request"),
    }
}
