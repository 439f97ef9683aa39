//! Connection manager messages (IBTA volume 1, 12.6), with IP addressing (annex A11).

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};

use zerocopy::{FromBytes, IntoBytes};

use super::extensions::{EMBEDDED_GUID_PREFIX, Extensions};
use super::mad::{MAD_LEN, MadHeader};
use super::shm::RendezvousId;
use crate::address::{Gid, Guid, Mtu};

const CLASS: u8 = 7;
const CLASS_VERSION: u8 = 2;
/// Every message of the connection manager, even a reply, uses the method Send.
const METHOD_SEND: u8 = 3;
/// Service ids of the TCP port space; the port fills the low 16 bits.
const TCP_SERVICES: u64 = 0x0106_0000;
/// The time that each end has to answer: about a second, as the exponent in 4.096 µs × 2^n.
const RESPONSE_TIMEOUT: u64 = 18;
/// The RNR retry count that means no limit.
const RNR_RETRY_FOR_EVER: u8 = 7;
/// How much longer a receipt (MRA) asks the peer to wait: about 17 s.
const SERVICE_TIMEOUT: u64 = 22;

const REQ: u16 = 0x10;
const MRA: u16 = 0x11;
const REJ: u16 = 0x12;
const REP: u16 = 0x13;
const RTU: u16 = 0x14;
const DREQ: u16 = 0x15;
const DREP: u16 = 0x16;

/// A big-endian field after the MAD header: its byte, the bits before it there, and its width.
#[derive(Clone, Copy)]
struct Field(usize, usize, usize);

const LOCAL_ID: Field = Field(0, 0, 32);
const REMOTE_ID: Field = Field(4, 0, 32);

/// The positions of the fields that both a request and a reply have.
struct OfferLayout {
    guid: Field,
    /// A reliable connection has no use for a queue key, so embedded ends put their rendezvous here.
    q_key: Field,
    number: Field,
    first_psn: Field,
    reads_served: Field,
    reads_issued: Field,
    flow_control: Field,
    rnr_retries: Field,
    private_data: usize,
}

mod req {
    use super::{Field, OfferLayout};

    pub const OFFER: OfferLayout = OfferLayout {
        guid: Field(16, 0, 64),
        q_key: Field(28, 0, 32),
        number: Field(32, 0, 24),
        first_psn: Field(44, 0, 24),
        reads_served: Field(35, 0, 8),
        reads_issued: Field(39, 0, 8),
        flow_control: Field(43, 7, 1),
        rnr_retries: Field(50, 5, 3),
        private_data: 176,
    };
    pub const SERVICE: Field = Field(8, 0, 64);
    pub const REMOTE_RESPONSE_TIMEOUT: Field = Field(43, 0, 5);
    pub const TRANSPORT: Field = Field(43, 5, 2);
    pub const LOCAL_RESPONSE_TIMEOUT: Field = Field(47, 0, 5);
    pub const RETRIES: Field = Field(47, 5, 3);
    pub const PKEY: Field = Field(48, 0, 16);
    pub const MTU: Field = Field(50, 0, 4);
    pub const MAX_CM_RETRIES: Field = Field(51, 0, 4);
    pub const LIDS: Field = Field(52, 0, 32);
    pub const LOCAL_GID: usize = 56;
    pub const REMOTE_GID: usize = 72;
    pub const TRAFFIC_CLASS: Field = Field(92, 0, 8);
    pub const HOP_LIMIT: Field = Field(93, 0, 8);
    pub const ACK_TIMEOUT: Field = Field(95, 0, 5);
    pub const IP_VERSION: Field = Field(141, 0, 4);
    pub const SOURCE_PORT: Field = Field(142, 0, 16);
    pub const SOURCE_IP: usize = 144;
    pub const DESTINATION_IP: usize = 160;
}

const REP_OFFER: OfferLayout = OfferLayout {
    guid: Field(28, 0, 64),
    q_key: Field(8, 0, 32),
    number: Field(12, 0, 24),
    first_psn: Field(20, 0, 24),
    reads_served: Field(24, 0, 8),
    reads_issued: Field(25, 0, 8),
    flow_control: Field(26, 7, 1),
    rnr_retries: Field(27, 0, 3),
    private_data: 36,
};
/// In a rejection or a receipt: which message it answers.
const ANSWERED: Field = Field(8, 0, 2);
const MRA_SERVICE_TIMEOUT: Field = Field(9, 0, 5);
const REJ_INFO_LEN: Field = Field(9, 0, 7);
const REJ_REASON: Field = Field(10, 0, 16);
const REJ_INFO: Field = Field(12, 0, 64);
const REJ_PRIVATE_DATA: usize = 84;
const DREQ_REMOTE_NUMBER: Field = Field(8, 0, 24);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct RejectReason(pub u16);

impl RejectReason {
    pub const TIMEOUT: Self = Self(4);
    pub const NO_SUCH_SERVICE: Self = Self(8);
    pub const INVALID_TRANSPORT: Self = Self(9);
    pub const STALE: Self = Self(10);
    pub const INVALID_MTU: Self = Self(26);
    pub const CONSUMER: Self = Self(28);
    pub const DUPLICATE: Self = Self(30);
}

/// The message that a rejection answers.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Rejected {
    Request = 0,
    Reply = 1,
    Nothing = 2,
}

/// What a request or a reply says about its sender's queue pair.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Offer {
    pub guid: Guid,
    pub number: u32,
    /// As Linux reads it: the first sequence number that the offer's sender will *receive*.
    pub first_psn: u32,
    pub reads_served: u8,
    pub reads_issued: u8,
    pub private_data: Vec<u8>,
    pub extensions: Extensions,
    /// Where the sender accepts links through shared memory, if it offers one.
    pub rendezvous: Option<RendezvousId>,
}

impl Offer {
    pub fn is_embedded(&self) -> bool {
        self.guid.get() >> 32 == EMBEDDED_GUID_PREFIX.into()
    }

    /// Reads the extensions from a MAD's attribute modifier, which is other senders' own affair.
    fn with_extensions(self, modifier: u32) -> Self {
        Self {
            extensions: Extensions::parse(if self.is_embedded() { modifier } else { 0 }),
            rendezvous: self.rendezvous.filter(|_| self.is_embedded()),
            ..self
        }
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Request {
    pub offer: Offer,
    pub source: SocketAddr,
    /// Port 0 if the service is outside the TCP port space.
    pub destination: SocketAddr,
    pub mtu: Mtu,
    pub ack_timeout: u8,
    pub retries: u8,
    pub traffic_class: u8,
    pub reliable_connected: bool,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Body {
    Request(Request),
    /// The request has arrived, and the answer will take a while.
    Receipt,
    /// With a timeout, `info` is the sender's GUID, by which Linux finds the connection.
    Reject {
        rejected: Rejected,
        reason: RejectReason,
        info: u64,
        private_data: Vec<u8>,
    },
    Reply(Offer),
    Ready,
    /// `number` is that of the receiver's queue pair.
    Disconnect {
        number: u32,
    },
    Disconnected,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Message {
    pub transaction: u64,
    /// The sender's id for the connection, and the receiver's, where known.
    pub sender_id: u32,
    pub receiver_id: u32,
    pub body: Body,
}

struct Data([u8; MAD_LEN - size_of::<MadHeader>()]);

impl Data {
    /// The bytes that hold a field, and how many bits follow it there.
    fn window(Field(byte, before, width): Field) -> (std::ops::Range<usize>, usize) {
        let len = (before + width).div_ceil(8);
        (byte..byte + len, len * 8 - before - width)
    }

    fn get(&self, field: Field) -> u64 {
        let (bytes, after) = Self::window(field);
        let window = self.0[bytes].iter().fold(0, |value, &byte| value << 8 | u64::from(byte));
        window >> after & u64::MAX >> (64 - field.2)
    }

    /// The field must still be zero.
    fn set(&mut self, field: Field, value: impl Into<u64>) {
        let (bytes, after) = Self::window(field);
        let window = ((value.into() & u64::MAX >> (64 - field.2)) << after).to_le_bytes();
        self.0[bytes].iter_mut().rev().zip(window).for_each(|(byte, bits)| *byte |= bits);
    }

    fn set_bytes(&mut self, offset: usize, bytes: &[u8]) {
        self.0[offset..].iter_mut().zip(bytes).for_each(|(byte, value)| *byte = *value);
    }

    fn offer(&self, layout: &OfferLayout) -> Offer {
        Offer {
            guid: Guid::new(self.get(layout.guid)),
            number: self.get(layout.number) as u32,
            first_psn: self.get(layout.first_psn) as u32,
            reads_served: self.get(layout.reads_served) as u8,
            reads_issued: self.get(layout.reads_issued) as u8,
            private_data: self.0[layout.private_data..].to_vec(),
            extensions: Extensions::default(),
            rendezvous: RendezvousId::new(self.get(layout.q_key) as u32),
        }
    }

    fn set_offer(&mut self, layout: &OfferLayout, offer: &Offer) {
        self.set(layout.guid, offer.guid.get());
        self.set(layout.q_key, offer.rendezvous.map_or(0, RendezvousId::get));
        self.set(layout.number, offer.number);
        self.set(layout.first_psn, offer.first_psn);
        self.set(layout.reads_served, offer.reads_served);
        self.set(layout.reads_issued, offer.reads_issued);
        self.set(layout.flow_control, true);
        self.set(layout.rnr_retries, RNR_RETRY_FOR_EVER);
        self.set_bytes(layout.private_data, &offer.private_data);
    }

    fn request(&self, modifier: u32) -> Option<Request> {
        let ip = |offset: usize| {
            let bits = u128::from_be_bytes(*self.0[offset..].first_chunk()?);
            Some(match self.get(req::IP_VERSION) {
                6 => Ipv6Addr::from(bits).to_canonical(),
                _ => Ipv4Addr::from(bits as u32).into(),
            })
        };
        let service = self.get(req::SERVICE);
        let port = if service & !0xffff == TCP_SERVICES { service as u16 } else { 0 };
        Some(Request {
            offer: self.offer(&req::OFFER).with_extensions(modifier),
            source: (ip(req::SOURCE_IP)?, self.get(req::SOURCE_PORT) as u16).into(),
            destination: (ip(req::DESTINATION_IP)?, port).into(),
            mtu: Mtu::from_code(self.get(req::MTU) as u8)?,
            ack_timeout: self.get(req::ACK_TIMEOUT) as u8,
            retries: self.get(req::RETRIES) as u8,
            traffic_class: self.get(req::TRAFFIC_CLASS) as u8,
            reliable_connected: self.get(req::TRANSPORT) == 0,
        })
    }

    fn set_request(&mut self, request: &Request) {
        let Request { source, destination, .. } = request;
        self.set_offer(&req::OFFER, &request.offer);
        self.set(req::SERVICE, TCP_SERVICES | u64::from(destination.port()));
        self.set(req::REMOTE_RESPONSE_TIMEOUT, RESPONSE_TIMEOUT);
        self.set(req::LOCAL_RESPONSE_TIMEOUT, RESPONSE_TIMEOUT);
        self.set(req::TRANSPORT, !request.reliable_connected);
        self.set(req::RETRIES, request.retries);
        self.set(req::TRAFFIC_CLASS, request.traffic_class);
        self.set(req::PKEY, u16::MAX);
        self.set(req::MTU, request.mtu.code());
        self.set(req::MAX_CM_RETRIES, 15u8);
        self.set(req::LIDS, u32::MAX); // Ethernet has no LIDs, so both are the permissive LID.
        self.set(req::HOP_LIMIT, 64u8);
        self.set(req::ACK_TIMEOUT, request.ack_timeout);
        self.set(req::IP_VERSION, if source.is_ipv4() { 4u8 } else { 6 });
        self.set(req::SOURCE_PORT, source.port());
        for (address, gid, ip) in [
            (source.ip(), req::LOCAL_GID, req::SOURCE_IP),
            (destination.ip(), req::REMOTE_GID, req::DESTINATION_IP),
        ] {
            self.set_bytes(gid, &Gid::from(address).octets());
            // Unlike a GID, the IP header has no `ffff` before an IPv4 address.
            match address {
                IpAddr::V4(address) => self.set_bytes(ip + 12, &address.octets()),
                IpAddr::V6(address) => self.set_bytes(ip, &address.octets()),
            }
        }
    }
}

impl Message {
    pub fn parse(mad: &[u8]) -> Option<Self> {
        let (header, data) = MadHeader::read_from_prefix(mad).ok()?;
        let data = Data(data.try_into().ok()?);
        let kind = (header.base_version, header.class, header.class_version, header.method);
        if kind != (1, CLASS, CLASS_VERSION, METHOD_SEND) {
            return None;
        }
        let modifier = header.attribute_modifier.get();
        let body = match header.attribute_id.get() {
            REQ => Body::Request(data.request(modifier)?),
            MRA => Body::Receipt,
            REJ => Body::Reject {
                rejected: match data.get(ANSWERED) {
                    0 => Rejected::Request,
                    1 => Rejected::Reply,
                    _ => Rejected::Nothing,
                },
                reason: RejectReason(data.get(REJ_REASON) as u16),
                info: data.get(REJ_INFO),
                private_data: data.0[REJ_PRIVATE_DATA..].to_vec(),
            },
            REP => Body::Reply(data.offer(&REP_OFFER).with_extensions(modifier)),
            RTU => Body::Ready,
            DREQ => Body::Disconnect { number: data.get(DREQ_REMOTE_NUMBER) as u32 },
            DREP => Body::Disconnected,
            _ => return None,
        };
        let receiver_id =
            if matches!(body, Body::Request(_)) { 0 } else { data.get(REMOTE_ID) as u32 };
        let (transaction, sender_id) = (header.transaction_id.get(), data.get(LOCAL_ID) as u32);
        Some(Self { transaction, sender_id, receiver_id, body })
    }

    pub fn emit(&self) -> [u8; MAD_LEN] {
        let mut data = Data([0; _]);
        data.set(LOCAL_ID, self.sender_id);
        data.set(REMOTE_ID, self.receiver_id);
        let attribute = match &self.body {
            Body::Request(request) => {
                data.set_request(request);
                REQ
            }
            Body::Receipt => {
                data.set(MRA_SERVICE_TIMEOUT, SERVICE_TIMEOUT);
                MRA
            }
            Body::Reject { rejected, reason, info, private_data } => {
                let info_len: u8 = if *reason == RejectReason::TIMEOUT { 8 } else { 0 };
                data.set(ANSWERED, *rejected as u8);
                data.set(REJ_INFO_LEN, info_len);
                data.set(REJ_REASON, reason.0);
                data.set(REJ_INFO, *info);
                data.set_bytes(REJ_PRIVATE_DATA, private_data);
                REJ
            }
            Body::Reply(offer) => {
                data.set_offer(&REP_OFFER, offer);
                REP
            }
            Body::Ready => RTU,
            Body::Disconnect { number } => {
                data.set(DREQ_REMOTE_NUMBER, *number);
                DREQ
            }
            Body::Disconnected => DREP,
        };
        let extensions = match &self.body {
            Body::Request(Request { offer, .. }) | Body::Reply(offer) => offer.extensions,
            _ => Extensions::default(),
        };
        let header = MadHeader {
            attribute_modifier: extensions.word().into(),
            base_version: 1,
            class: CLASS,
            class_version: CLASS_VERSION,
            method: METHOD_SEND,
            transaction_id: self.transaction.into(),
            attribute_id: attribute.into(),
            ..MadHeader::default()
        };
        let mut mad = [0; MAD_LEN];
        let (head, tail) = mad.split_at_mut(size_of::<MadHeader>());
        head.copy_from_slice(header.as_bytes());
        tail.copy_from_slice(&data.0);
        mad
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::cm::{MAX_ACCEPT_DATA, MAX_CONNECT_DATA, MAX_REJECT_DATA};

    fn offer(private_len: usize) -> Offer {
        Offer {
            guid: Guid::new(0x0102_0304_0506_0708),
            number: 0xab_cdef,
            first_psn: 0x12_3456,
            reads_served: 3,
            reads_issued: 4,
            private_data: (1..=private_len as u8).collect(),
            extensions: Extensions::default(),
            rendezvous: None,
        }
    }

    fn request(source: &str, destination: &str) -> Message {
        let request = Request {
            offer: offer(MAX_CONNECT_DATA),
            source: source.parse().unwrap(),
            destination: destination.parse().unwrap(),
            mtu: Mtu::at_most(1024).unwrap(),
            ack_timeout: 17,
            retries: 6,
            traffic_class: 106,
            reliable_connected: true,
        };
        Message { transaction: 9, sender_id: 5, receiver_id: 0, body: Body::Request(request) }
    }

    #[test]
    fn a_request_has_the_layout_that_linux_reads() {
        let mad = request("192.0.2.1:4660", "192.0.2.2:7174").emit();
        assert_eq!(mad[..4], [1, 7, 2, 3]);
        assert_eq!(mad[32..40], [0, 0, 0, 0, 0x01, 0x06, 0x1c, 0x06]);
        assert_eq!(mad[56..60], [0xab, 0xcd, 0xef, 3]);
        assert_eq!(mad[68..76], [0x12, 0x34, 0x56, 18 << 3 | 6, 0xff, 0xff, 3 << 4 | 7, 0xf0]);
        assert_eq!(mad[90..96], [0xff, 0xff, 192, 0, 2, 1]);
        assert_eq!(mad[116..118], [106, 64]);
        assert_eq!(mad[164..168], [0, 0x40, 0x12, 0x34]);
        assert_eq!(mad[178..184], [0, 0, 192, 0, 2, 1]);
        assert_eq!(mad[200..203], [1, 2, 3]);
    }

    #[test]
    fn only_an_embedded_senders_extensions_are_read() {
        let extensions = Extensions::parse(u32::MAX);
        let embedded = Guid::new(u64::from(EMBEDDED_GUID_PREFIX) << 32);
        for (guid, expected) in [(embedded, extensions), (Guid::new(1), Extensions::default())] {
            let body = Body::Reply(Offer { guid, extensions, ..offer(0) });
            let mad = Message { transaction: 1, sender_id: 2, receiver_id: 3, body }.emit();
            let body = Message::parse(&mad).unwrap().body;
            assert!(matches!(body, Body::Reply(offer) if offer.extensions == expected));
        }
    }

    #[test]
    fn every_message_round_trips_with_its_full_private_data() {
        let private_data = vec![7; MAX_REJECT_DATA];
        let (rejected, reason) = (Rejected::Reply, RejectReason::TIMEOUT);
        let others = [
            Body::Receipt,
            Body::Reject { rejected, reason, info: u64::MAX, private_data },
            Body::Reply(offer(MAX_ACCEPT_DATA)),
            Body::Ready,
            Body::Disconnect { number: 0xfe_dcba },
            Body::Disconnected,
        ]
        .map(|body| Message { transaction: 1, sender_id: 2, receiver_id: 3, body });
        let requests =
            [request("192.0.2.1:1", "192.0.2.2:2"), request("[fd00::1]:1", "[fd00::2]:2")];
        for message in requests.into_iter().chain(others) {
            assert_eq!(Message::parse(&message.emit()).as_ref(), Some(&message));
            assert_eq!(Message::parse(&message.emit()[..255]), None);
        }
    }
}
