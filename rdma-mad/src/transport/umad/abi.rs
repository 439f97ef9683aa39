//! Version 5 of the interface in the kernel's `rdma/ib_user_mad.h`.

#![allow(unsafe_code)]

use std::fs::File;
use std::io;

use rustix::ioctl::{Opcode, Updater, ioctl, opcode};
use zerocopy::network_endian::{U16, U32};
use zerocopy::{FromBytes, Immutable, IntoBytes};

pub(super) const VERSION: &str = "5";
pub(super) const HEADER_LEN: usize = size_of::<Header>();

/// `ib_user_mad_hdr`, which precedes each datagram that is read or written.
#[derive(Default, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub(super) struct Header {
    pub agent: u32,
    pub status: u32,
    pub timeout_ms: u32,
    pub retries: u32,
    /// The length of the message that arrived, including this header.
    pub length: u32,
    pub queue_pair: U32,
    pub q_key: U32,
    pub lid: U16,
    pub service_level: u8,
    pub path_bits: u8,
    pub has_gid: u8,
    pub gid_index: u8,
    pub hop_limit: u8,
    pub traffic_class: u8,
    pub gid: [u8; 16],
    pub flow_label: U32,
    pub p_key_index: u16,
    pub reserved: [u8; 6],
}

/// `ib_user_mad_reg_req2`.
#[derive(Default)]
#[repr(C, align(8))]
pub(super) struct Registration {
    /// The kernel fills this in.
    pub agent: u32,
    pub queue_pair: u32,
    pub class: u8,
    pub class_version: u8,
    pub reserved: u16,
    pub flags: u32,
    /// A bit for each method whose requests the agent takes.
    pub methods: [u64; 2],
    pub oui: u32,
    pub rmpp_version: u8,
    pub padding: [u8; 3],
}

const _: () = assert!(HEADER_LEN == 64 && size_of::<Registration>() == 40);

/// Registers an agent, and returns its id. A file's first registration also makes the kernel use
/// [`Header`] instead of an older, shorter layout.
pub(super) fn register(device: &File, mut registration: Registration) -> io::Result<u32> {
    const REGISTER_AGENT2: Opcode = opcode::read_write::<Registration>(0x1b, 4);
    // SAFETY: the request reads and writes one `ib_user_mad_reg_req2`, whose layout `Registration`
    // has, and every bit pattern is a valid `Registration`.
    unsafe { ioctl(device, Updater::<REGISTER_AGENT2, _>::new(&mut registration)) }?;
    Ok(registration.agent)
}
