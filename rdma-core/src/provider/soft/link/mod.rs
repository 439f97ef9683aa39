//! What the embedded device's links have in common.

pub(super) mod cmsg;
