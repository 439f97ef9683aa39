//! Datagrams that arrived.

use std::fmt;

use rdma_core::wire::mad::MadHeader;
use zerocopy::FromBytes;

use super::{Address, Class, Method, rmpp, sa};

/// A reply or a request that has arrived. It is one datagram, or a reassembled RMPP transfer.
#[derive(Clone)]
pub struct Message {
    header: MadHeader,
    bytes: Vec<u8>,
    source: Address,
    /// Whether the transport may have dropped the end.
    pub(crate) is_truncated: bool,
}

impl Message {
    /// Returns `None` if `bytes` is shorter than the common header.
    pub(crate) fn new(bytes: Vec<u8>, source: Address) -> Option<Self> {
        let (header, _) = MadHeader::read_from_prefix(&bytes).ok()?;
        Some(Self { header, bytes, source, is_truncated: false })
    }

    /// The sender's address.
    pub fn source(&self) -> Address {
        self.source
    }

    /// The method; a reply's has its top bit set.
    pub fn method(&self) -> Method {
        Method::from_code(self.header.method)
    }

    /// The attribute's number.
    pub fn attribute(&self) -> u16 {
        self.header.attribute_id.get()
    }

    /// The attribute modifier.
    pub fn modifier(&self) -> u32 {
        self.header.attribute_modifier.get()
    }

    /// What follows the class's header: the attribute or the table, and any padding.
    pub fn data(&self) -> &[u8] {
        self.bytes.get(self.class().data_offset()..).unwrap_or_default()
    }

    /// The whole message, including its headers.
    pub fn as_bytes(&self) -> &[u8] {
        &self.bytes
    }

    pub(crate) fn header(&self) -> &MadHeader {
        &self.header
    }

    /// The class, without its OUI.
    pub(crate) fn class(&self) -> Class {
        let MadHeader { class, class_version, base_version, .. } = self.header;
        Class::new(class, class_version).with_base_version(base_version)
    }

    /// The low half of the transaction id, which the requester chooses. Transports overwrite the
    /// high half.
    pub(crate) fn id(&self) -> u32 {
        self.header.transaction_id.get() as u32
    }

    pub(crate) fn is_rmpp(&self) -> bool {
        self.class().has_rmpp()
            && self.bytes.get(rmpp::FLAGS_AT).is_some_and(|flags| flags & rmpp::ACTIVE != 0)
    }

    /// The distance in bytes between a table's records, or `None` if the SA header is incomplete.
    pub(crate) fn stride(&self) -> Option<usize> {
        let words = self.bytes.get(..sa::COMPONENT_MASK.end)?[sa::STRIDE].try_into().ok()?;
        Some(8 * usize::from(u16::from_be_bytes(words)))
    }
}

impl fmt::Debug for Message {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Message")
            .field("source", &self.source)
            .field("header", &self.header)
            .field("len", &self.bytes.len())
            .finish()
    }
}
