//! What both ends do on one connection.
//!
//! One task owns a [`Session`], and with it the connection and the table of calls. It packs frames
//! into messages and hands the peer's to its [`Role`], which is the client's or the server's. Other
//! tasks reach it through the outbox in [`Shared`].
//!
//! A large body stays where it is, as an [`Offer`]. The receiver reads it through an [`Incoming`],
//! and then always sends a release, which is the only thing besides the end of the connection that
//! frees the offer.

mod budget;
mod driver;
mod incoming;
mod messages;
mod offer;
mod shared;
mod spare;

pub(crate) use budget::{Charge, Totals};
pub(crate) use driver::{Role, Session};
pub use incoming::Incoming;
pub(crate) use messages::Greeted;
pub(crate) use offer::Offer;
pub(crate) use shared::{Answer, Command, Shared, check_len};
