//! Answers to requests, and their wire format.

use rdma_core::wire::mad::{MAD_LEN, MadHeader};
use zerocopy::IntoBytes;

use super::{HEADER_LEN, Message, rmpp, sa};
use crate::error::{Error, Result};

/// An [`Agent`](crate::Agent)'s answer to a request. Its headers are copied from the request.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[must_use]
pub struct Reply {
    status: u16,
    data: Vec<u8>,
    /// For a table, the distance between its records.
    stride: Option<usize>,
}

impl Reply {
    /// A reply with one attribute, which must fit in a datagram.
    pub fn new(data: impl Into<Vec<u8>>) -> Self {
        Self { data: data.into(), ..Self::default() }
    }

    /// A subnet administrator's reply with any number of records, which is sent with RMPP.
    pub fn table<R: AsRef<[u8]>>(records: &[R]) -> Self {
        let longest = records.iter().map(|record| record.as_ref().len()).max();
        let stride = longest.unwrap_or(0).next_multiple_of(8);
        let mut data = Vec::with_capacity(stride * records.len());
        for record in records {
            data.extend_from_slice(record.as_ref());
            data.resize(data.len() + stride - record.as_ref().len(), 0);
        }
        Self { status: 0, data, stride: Some(stride) }
    }

    /// Sets the status, which is zero by default (13.4.7).
    pub fn status(self, status: u16) -> Self {
        Self { status, ..self }
    }

    pub(crate) fn encode(&self, request: &Message) -> Result<Vec<u8>> {
        let class = request.class();
        let mut bytes = request.as_bytes().to_vec();
        bytes.resize(class.data_offset(), 0);
        let header = MadHeader {
            method: request.method().response().code(),
            status: self.status.into(),
            ..*request.header()
        };
        bytes[..HEADER_LEN].copy_from_slice(header.as_bytes());
        if class.has_rmpp() {
            bytes[HEADER_LEN..rmpp::END].fill(0);
        }
        if class.is_sa() {
            bytes[sa::SM_KEY.start..sa::STRIDE.end].fill(0);
        }
        bytes.extend_from_slice(&self.data);
        match self.stride.map(|stride| u16::try_from(stride / 8)) {
            Some(Ok(words)) if class.is_sa() => {
                bytes[sa::STRIDE].copy_from_slice(&words.to_be_bytes());
                (bytes[rmpp::VERSION_AT], bytes[rmpp::TYPE_AT]) = (1, 1);
                bytes[rmpp::FLAGS_AT] = rmpp::ACTIVE;
            }
            Some(_) => {
                return Err(Error::invalid(
                    "a table answers only the SA class, with records of under 512 KiB",
                ));
            }
            None if self.data.len() > class.max_data_len() => {
                let (limit, len) = (class.max_data_len(), self.data.len());
                return Err(Error::invalid(format!("the reply holds {limit} bytes, not {len}")));
            }
            None => bytes.resize(bytes.len().max(MAD_LEN), 0),
        }
        Ok(bytes)
    }
}
