//! Requests, and their wire format.

use std::ops::Range;

use rdma_core::wire::mad::{MAD_LEN, MadHeader};
use zerocopy::IntoBytes;

use super::{Class, Destination, HEADER_LEN, Method, rmpp, sa};
use crate::error::{Error, Result};

const OUI: Range<usize> = 37..40;
/// DrSLID and DrDLID, which would join a directed route to LID-routed segments (14.2.1.2).
const ROUTE_LIDS: Range<usize> = 32..36;
/// Where the route's first port goes. The initial path starts a byte earlier, with an unused entry.
const ROUTE_PORTS_AT: usize = 129;

/// A request of any class, which must fit in one datagram. See
/// [`Client::call`](crate::Client::call) for an example.
#[derive(Clone, Debug, PartialEq, Eq)]
#[must_use]
pub struct Request {
    pub(crate) class: Class,
    pub(crate) method: Method,
    pub(crate) attribute: u16,
    modifier: u32,
    class_header: Vec<u8>,
    data: Vec<u8>,
}

impl Request {
    /// A request for `attribute`, whose modifier and data are all zeros.
    pub fn new(class: Class, method: Method, attribute: u16) -> Self {
        Self { class, method, attribute, modifier: 0, class_header: Vec::new(), data: Vec::new() }
    }

    /// Sets the attribute modifier, such as a port's or a block's number.
    pub fn modifier(self, modifier: u32) -> Self {
        Self { modifier, ..self }
    }

    /// Sets the bytes between the common header and the attribute, where a class keeps its keys. A
    /// vendor's OUI and a directed route's fields overwrite their places in them.
    pub fn class_header(self, bytes: impl Into<Vec<u8>>) -> Self {
        Self { class_header: bytes.into(), ..self }
    }

    /// Sets the attribute's bytes. For a class whose header this crate does not know, they are
    /// everything after the common header.
    pub fn data(self, bytes: impl Into<Vec<u8>>) -> Self {
        Self { data: bytes.into(), ..self }
    }

    pub(crate) fn sa(method: Method, attribute: u16, key: u64, mask: u64, data: &[u8]) -> Self {
        let mut headers = [0; sa::COMPONENT_MASK.end];
        headers[sa::SM_KEY].copy_from_slice(&key.to_be_bytes());
        headers[sa::COMPONENT_MASK].copy_from_slice(&mask.to_be_bytes());
        Self::new(Class::SUBNET_ADMINISTRATION, method, attribute)
            .class_header(&headers[HEADER_LEN..])
            .data(data)
    }

    /// Builds the datagram. Its transaction id is zero, for the engine to fill in.
    pub(crate) fn encode(&self, destination: &Destination) -> Result<Vec<u8>> {
        self.check(destination)?;
        let (mut class, offset) = (self.class, self.class.data_offset());
        let mut bytes = vec![0; MAD_LEN.max(offset + self.data.len())];
        bytes[HEADER_LEN..][..self.class_header.len()].copy_from_slice(&self.class_header);
        bytes[offset..][..self.data.len()].copy_from_slice(&self.data);
        if class.has_oui() {
            bytes[OUI].copy_from_slice(&class.oui.to_be_bytes()[1..]);
        }
        let mut hops = 0;
        if let Destination::Route(route) = destination {
            class.id = Class::DIRECTED_ROUTE.id;
            hops = route.ports().len();
            bytes[ROUTE_LIDS].fill(0xff);
            bytes[ROUTE_PORTS_AT..][..hops].copy_from_slice(route.ports());
        }
        let header = MadHeader {
            base_version: class.base_version,
            class: class.id,
            class_version: class.version,
            method: self.method.code(),
            class_specific: (hops as u16).into(),
            attribute_id: self.attribute.into(),
            attribute_modifier: self.modifier.into(),
            ..MadHeader::default()
        };
        bytes[..HEADER_LEN].copy_from_slice(header.as_bytes());
        Ok(bytes)
    }

    fn check(&self, destination: &Destination) -> Result<()> {
        let Self { class, method, class_header, data, .. } = self;
        let is_routed = matches!(destination, Destination::Route(_));
        let max_header_len = class.data_offset() - HEADER_LEN;
        let rmpp_flags = class_header.get(rmpp::FLAGS_AT - HEADER_LEN).filter(|_| class.has_rmpp());
        let problem = if method.is_response() {
            format!("method {method:?} is a response, not a request")
        } else if data.len() > class.max_data_len() {
            format!("the request holds {} bytes of data, not {}", class.max_data_len(), data.len())
        } else if class_header.len() > max_header_len {
            format!("the class's header has {max_header_len} bytes, not {}", class_header.len())
        } else if rmpp_flags.is_some_and(|flags| flags & rmpp::ACTIVE != 0) {
            "a request cannot be sent with RMPP".to_owned()
        } else if is_routed && (!class.is_smp() || class.base_version != 1) {
            "only InfiniBand's SMPs can follow a directed route".to_owned()
        } else if !is_routed && class.id == Class::DIRECTED_ROUTE.id {
            "class 0x81 needs a directed route for its destination".to_owned()
        } else if let Destination::Address(address) = destination {
            return address.check();
        } else {
            return Ok(());
        };
        Err(Error::invalid(problem))
    }
}
