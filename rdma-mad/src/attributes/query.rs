//! Queries of the subnet administrator, and the replies to them (15.2.1, 15.4).

use std::fmt;
use std::marker::PhantomData;

use super::Attribute;
use super::field::{Bits, Encode};
use crate::error::{Error, Result};
use crate::message::{Message, Method, Request};

/// The bytes available for an attribute in one SA datagram.
const DATA_LEN: usize = 200;

/// A record that the subnet administrator keeps. Only this crate's types implement it; for others
/// there is [`Client::call`](crate::Client::call).
pub trait Record: Attribute {}

/// The components that a record must match, or that a join or a registration supplies.
///
/// Each method sets a field and its bit in the component mask. If a value does not fit its field,
/// the call that takes the query fails with [`InvalidInput`](crate::ErrorKind::InvalidInput).
///
/// # Examples
///
/// ```
/// use rdma_mad::attributes::{NodeRecord, NodeType};
///
/// let query = NodeRecord::query().node_type(NodeType::SWITCH).port_count(36);
/// assert_eq!(query.component_mask(), 0b11_0000);
/// ```
#[doc(alias = "comp_mask")]
#[must_use]
#[derive(Clone)]
pub struct Query<R> {
    template: [u8; DATA_LEN],
    component_mask: u64,
    names: Vec<&'static str>,
    first_error: Option<Error>,
    record: PhantomData<fn() -> R>,
}

impl<R> Default for Query<R> {
    fn default() -> Self {
        Self {
            template: [0; DATA_LEN],
            component_mask: 0,
            names: Vec::new(),
            first_error: None,
            record: PhantomData,
        }
    }
}

impl<R: Record> Query<R> {
    /// The component mask that goes on the wire.
    pub fn component_mask(&self) -> u64 {
        self.component_mask
    }

    pub(crate) fn has(&self, name: &str) -> bool {
        self.names.contains(&name)
    }

    pub(super) fn set(
        mut self,
        name: &'static str,
        bits: Bits,
        components: u64,
        value: &impl Encode,
    ) -> Self {
        let encoded = value.encode();
        if encoded > bits.max() {
            return self.refuse(format!("{name} has {} bits, too few for {value:?}", bits.width));
        }
        bits.write(&mut self.template, encoded);
        self.mark(name, components)
    }

    pub(super) fn set_text(
        mut self,
        name: &'static str,
        bits: Bits,
        components: u64,
        text: &[u8],
    ) -> Self {
        let field = &mut self.template[bits.bytes()];
        if text.len() > field.len() {
            let limit = field.len();
            return self.refuse(format!("{name} holds {limit} bytes, not {}", text.len()));
        }
        field.fill(0);
        field[..text.len()].copy_from_slice(text);
        self.mark(name, components)
    }

    fn mark(mut self, name: &'static str, components: u64) -> Self {
        self.component_mask |= components;
        self.names.push(name);
        self
    }

    pub(super) fn refuse(mut self, reason: String) -> Self {
        self.first_error
            .get_or_insert_with(|| Error::invalid(format!("in a {}, {reason}", R::NAME)));
        self
    }

    pub(crate) fn to_request(&self, method: Method, sm_key: u64) -> Result<Request> {
        match &self.first_error {
            Some(first_error) => Err(first_error.clone()),
            None => Ok(Request::sa(method, R::ID, sm_key, self.component_mask, &self.template)),
        }
    }

    /// Splits the reply to a GetTable into its records.
    pub(crate) fn parse_table(reply: &Message) -> Result<Vec<R>> {
        let stride =
            reply.stride().ok_or_else(|| Error::malformed("the table's header is cut short"))?;
        let data = reply.data();
        // Without RMPP a datagram is padded to its full length, so its length does not give the
        // number of records. A stride of zero then marks an empty table.
        if data.is_empty() || (stride == 0 && !reply.is_rmpp()) {
            return Ok(Vec::new());
        }
        if !reply.is_rmpp() {
            return Err(Error::malformed("the table came without RMPP, so its length is unknown"));
        }
        if stride < R::LEN {
            return Err(Error::malformed(format!(
                "the table's records are {stride} bytes apart, but a {} has {}",
                R::NAME,
                R::LEN
            )));
        }
        data.chunks(stride).map(R::parse).collect()
    }
}

/// Reads like `NodeRecord with lid 3, node_type switch`.
impl<R: Record> fmt::Display for Query<R> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(R::NAME)?;
        let fields = R::parse(&self.template).map(|record| record.fields()).unwrap_or_default();
        let mut separator = " with";
        for (name, value) in fields.iter().filter(|(name, _)| self.has(name)) {
            // Hide the keys, because errors quote queries and end up in logs.
            let value: &dyn fmt::Debug =
                if ["key", "m_key"].contains(name) { &format_args!("(hidden)") } else { value };
            write!(f, "{separator} {name} {value:?}")?;
            separator = ",";
        }
        Ok(())
    }
}

impl<R: Record> fmt::Debug for Query<R> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Query({self})")
    }
}
