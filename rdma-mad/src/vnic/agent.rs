//! Answers a manager's requests. Nothing here does I/O.

use rdma_core::vnic::{Cast, MacEntry, MacTable, PortConfig, Switchboard, VirtualPort};
use zerocopy::{FromBytes, IntoBytes};

use super::{
    CLASS, ErrorCounters, MacListHeader, MacTableEntry, MacTableHeader, OUI, PortIdentity,
    SummaryCounters, VERSION, VeswPortInfo, id,
};
use crate::log;
use crate::message::{Message, Method, Reply};

/// The data of a successful reply, or the status of a failed one (13.4.7).
type Answer = Result<Vec<u8>, u16>;

const BAD_VERSION: u16 = 0x04;
const UNSUPPORTED: u16 = 0x0c;
const INVALID: u16 = 0x1c;

const OUI_AT: usize = 37;
const CLASS_PORT_INFO_LEN: usize = 80;
/// The response time that the agent advertises: 4.096 µs times 2 to this power, about a second.
const RESPONSE_TIME: u8 = 18;

/// Applies an Ethernet Manager's Get and Set requests to running ports. A Set takes effect with the
/// next frame, and one that is refused changes nothing.
///
/// # Examples
///
/// [`serve`](Self::serve) takes requests from a datagram queue pair. On an Omni-Path port they come
/// through an [`Agent`](crate::Agent) instead:
///
/// ```no_run
/// use rdma_mad::vnic::{CLASS, EthernetAgent};
/// use rdma_mad::{Client, Method};
///
/// # async fn run(client: Client, ports: &rdma_core::vnic::Switchboard) -> rdma_mad::Result<()> {
/// let mut ethernet = EthernetAgent::new(ports);
/// let mut agent = client.listen(CLASS, &[Method::GET, Method::SET]).await?;
/// loop {
///     let request = agent.recv().await?;
///     agent.reply(&request, &ethernet.answer(&request))?;
/// }
/// # }
/// ```
#[derive(Debug)]
pub struct EthernetAgent {
    ports: Vec<ManagedPort>,
}

#[derive(Debug)]
struct ManagedPort {
    port: VirtualPort,
    /// The last Set and the MAC table's digest. A Get must echo fields that the port itself does
    /// not use.
    stored: VeswPortInfo,
}

impl EthernetAgent {
    /// An agent for the ports of `switchboard`. Requests name a port by its index there.
    pub fn new(switchboard: &Switchboard) -> Self {
        let manage =
            |port: &VirtualPort| ManagedPort { port: port.clone(), stored: Default::default() };
        Self { ports: switchboard.ports().iter().map(manage).collect() }
    }

    /// Carries out a request, and returns its reply. It does not check who sent the request.
    pub fn answer(&mut self, request: &Message) -> Reply {
        self.answer_within(request, CLASS.max_data_len())
    }

    /// Returns the encoded reply to a datagram, of at most `max_len` bytes, or `None` if the
    /// datagram is not a request of this class.
    pub(super) fn answer_datagram(&mut self, datagram: &[u8], max_len: usize) -> Option<Vec<u8>> {
        let request = Message::new(datagram.to_vec(), rdma_core::Lid::new(0).into())
            .filter(|request| is_of_the_class(request) && !request.method().is_response())?;
        let max_data_len = max_len.saturating_sub(CLASS.data_offset()).min(CLASS.max_data_len());
        self.answer_within(&request, max_data_len).encode(&request).ok()
    }

    fn answer_within(&mut self, request: &Message, max_len: usize) -> Reply {
        match self.execute(request, max_len) {
            Ok(data) if data.len() <= max_len => Reply::new(data),
            answer => Reply::default().status(answer.err().unwrap_or(INVALID)),
        }
    }

    fn execute(&mut self, request: &Message, max_len: usize) -> Answer {
        if !is_of_the_class(request) || request.class() != CLASS.with_oui(0) {
            return Err(BAD_VERSION);
        }
        let (count, index, data) = (self.ports.len(), request.modifier() as u8, request.data());
        let port = self.ports.get_mut(usize::from(index)).ok_or(INVALID);
        match (request.method(), request.attribute()) {
            (Method::GET, id::CLASS_PORT_INFO) => {
                let mut info = vec![VERSION, VERSION, count as u8, 0, 0, 0, 0, RESPONSE_TIME];
                info.resize(CLASS_PORT_INFO_LEN, 0);
                Ok(info)
            }
            (Method::SET, id::PORT_INFO | id::DELETE) if max_len < size_of::<VeswPortInfo>() => {
                Err(INVALID)
            }
            (Method::GET, id::PORT_INFO) => Ok(port?.info()),
            (Method::SET, id::PORT_INFO) => port?.set_info(data),
            (Method::SET, id::DELETE) => port?.delete(),
            (Method::GET, id::MAC_TABLE) => port?.table(data, max_len),
            (Method::SET, id::MAC_TABLE) => port?.set_table(data, max_len),
            (Method::GET, id::UNICAST_MACS) => port?.list(Cast::Unicast, data, max_len),
            (Method::GET, id::MULTICAST_MACS) => port?.list(Cast::Multicast, data, max_len),
            (Method::GET, id::SUMMARY_COUNTERS) => port.map(|port| {
                SummaryCounters::of(port.identity(index), &port.port.statistics()).as_bytes().into()
            }),
            (Method::GET, id::ERROR_COUNTERS) => port.map(|port| {
                ErrorCounters::of(port.identity(index), &port.port.statistics()).as_bytes().into()
            }),
            _ => Err(UNSUPPORTED),
        }
    }
}

fn is_of_the_class(request: &Message) -> bool {
    request.class().id() == CLASS.id()
        && request.as_bytes().get(OUI_AT..OUI_AT + 3) == Some(&OUI.to_be_bytes()[1..])
}

/// Splits a request's data into a leading `T` and the rest.
fn read<T: FromBytes>(data: &[u8]) -> Result<(T, &[u8]), u16> {
    T::read_from_prefix(data).map_err(|_| INVALID)
}

impl ManagedPort {
    fn configure(
        &self,
        change: impl FnOnce(PortConfig) -> rdma_core::Result<PortConfig>,
    ) -> Result<(), u16> {
        // The reply has only a status, so the reason goes to the log.
        self.port.configure(change).map_err(|error| {
            log::warn!(%error, "refusing the Ethernet Manager's Set");
            INVALID
        })
    }

    fn identity(&self, index: u8) -> PortIdentity {
        let vesw_id = self.port.config().switch_id().into();
        PortIdentity { index: u16::from(index).into(), vesw_id, port_num: self.stored.port_num }
    }

    fn info(&self) -> Vec<u8> {
        let mut info = self.stored;
        info.describe(&self.port.config(), &self.port.interface());
        info.as_bytes().into()
    }

    fn set_info(&mut self, data: &[u8]) -> Answer {
        let (mut info, _) = read::<VeswPortInfo>(data)?;
        self.configure(|config| info.apply(config))?;
        info.mac_table_digest = self.stored.mac_table_digest;
        self.stored = info;
        Ok(self.info())
    }

    fn delete(&mut self) -> Answer {
        self.configure(|_| Ok(PortConfig::default()))?;
        self.stored = VeswPortInfo::default();
        Ok(self.info())
    }

    fn table(&self, data: &[u8], max_len: usize) -> Answer {
        let (header, _) = read::<MacTableHeader>(data)?;
        let config = self.port.config();
        let entry = |row| config.mac_table().get(row).map(MacTableEntry::from).unwrap_or_default();
        let entries: Vec<_> = rows(header, max_len)?.map(entry).collect();
        let header = MacTableHeader { digest: self.stored.mac_table_digest, ..header };
        Ok([header.as_bytes(), entries.as_bytes()].concat())
    }

    fn set_table(&mut self, data: &[u8], max_len: usize) -> Answer {
        let (header, rest) = read::<MacTableHeader>(data)?;
        let rows = rows(header, max_len)?;
        let (entries, _) =
            <[MacTableEntry]>::ref_from_prefix_with_elems(rest, rows.len()).map_err(|_| INVALID)?;
        let entries: Vec<_> = entries.iter().copied().map(MacEntry::from).collect();
        self.configure(|config| {
            let mut table = config.mac_table().clone();
            table.set(rows.start, &entries).map(|()| config.with_mac_table(table))
        })?;
        self.stored.mac_table_digest = header.digest;
        self.table(data, max_len)
    }

    fn list(&self, cast: Cast, data: &[u8], max_len: usize) -> Answer {
        let (asked, _) = read::<MacListHeader>(data)?;
        let most = max_len.saturating_sub(size_of::<MacListHeader>()) / 6;
        let count = match usize::from(asked.count.get()) {
            0 => most,
            count if count <= most => count,
            _ => return Err(INVALID),
        };
        let interface = self.port.interface();
        let all = interface.addresses(cast);
        let part = all.iter().skip(asked.first.get().into()).take(count);
        let part: Vec<_> = part.map(|mac| mac.octets()).collect();
        let header = MacListHeader {
            first: asked.first,
            count: (part.len() as u16).into(),
            total: u16::try_from(all.len()).unwrap_or(u16::MAX).into(),
            generation: interface.generation(cast).into(),
        };
        Ok([header.as_bytes(), part.as_flattened()].concat())
    }
}

/// The rows that `header` names, if they are in the table and fit a reply.
fn rows(header: MacTableHeader, max_len: usize) -> Result<std::ops::Range<usize>, u16> {
    let (first, count) = (usize::from(header.first.get()), usize::from(header.count.get()));
    let len = size_of::<MacTableHeader>() + count * size_of::<MacTableEntry>();
    (len <= max_len && first + count <= MacTable::ROWS)
        .then_some(first..first + count)
        .ok_or(INVALID)
}
