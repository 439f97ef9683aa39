//! Converts between addresses and umad headers, which name P_Keys and GIDs by their index in the
//! port's tables.

use std::io;

use rdma_core::{Gid, Lid};
use rustc_hash::FxHashMap;
use rustix::io::Errno;

use super::abi::Header;
use super::sysfs::{Scope, SysfsPort};
use crate::error::{Error, ErrorKind, Result};
use crate::message::{Address, Class, Ingress};

const DEFAULT_P_KEY: u16 = 0xffff;
/// With the subnet prefix, this makes a GID at which every subnet administrator answers.
const SA_WELL_KNOWN_GUID: u64 = 0x0200_0000_0000_0002;

pub(super) struct Addressing {
    port: SysfsPort,
    is_ethernet: bool,
    p_keys: FxHashMap<u16, u16>,
    gids: FxHashMap<Scope, u8>,
    /// The subnet administrator's GID, once the port has proved to need a global route header.
    sa_gid: Option<Gid>,
}

impl Addressing {
    pub fn new(port: SysfsPort) -> Self {
        let is_ethernet = port.is_ethernet();
        Self {
            port,
            is_ethernet,
            p_keys: FxHashMap::default(),
            gids: FxHashMap::default(),
            sa_gid: None,
        }
    }

    pub fn clear_cache(&mut self) {
        self.p_keys.clear();
        self.gids.clear();
        self.sa_gid = None;
    }

    pub fn header(&mut self, class: Class, to: &Address) -> Result<Header> {
        if self.is_ethernet && (class.is_smp() || to.gid.is_none()) {
            return Err(Error::ethernet(&self.port));
        }
        if !self.is_ethernet && to.lid == Lid::new(0) {
            let message = format!("{to} comes without a LID, which InfiniBand needs");
            return Err(Error::new(ErrorKind::Unsupported, message));
        }
        let ingress = match to.ingress {
            Some(ingress) => ingress,
            None => Ingress {
                p_key_index: self.p_key_index(to.p_key)?,
                gid_index: self.gid_index(to.gid)?,
                path_bits: 0,
            },
        };
        Ok(Header {
            queue_pair: to.queue_pair.into(),
            q_key: to.q_key.into(),
            lid: to.lid.get().into(),
            service_level: to.service_level,
            path_bits: ingress.path_bits,
            has_gid: to.gid.is_some().into(),
            gid_index: ingress.gid_index,
            hop_limit: u8::MAX,
            traffic_class: to.traffic_class,
            gid: to.gid.unwrap_or_default().octets(),
            flow_label: to.flow_label.into(),
            p_key_index: ingress.p_key_index,
            ..Header::default()
        })
    }

    /// Passes `header` to `write`, with a global route header for the subnet administrator if the
    /// port needs one.
    ///
    /// A virtual function refuses every address without such a header. Sysfs does not say which
    /// ports do, so the first refusal is how to find out.
    pub fn write(
        &mut self,
        class: Class,
        mut header: Header,
        mut write: impl FnMut(&Header) -> io::Result<()>,
    ) -> io::Result<()> {
        if !class.is_sa() || header.has_gid != 0 {
            return write(&header);
        }
        let gid = match self.sa_gid {
            Some(gid) => gid,
            None => match write(&header) {
                Err(error) if Errno::from_io_error(&error) == Some(Errno::INVAL) => {
                    self.port.gid_in_subnet(SA_WELL_KNOWN_GUID).ok_or(error)?
                }
                outcome => return outcome,
            },
        };
        (header.has_gid, header.gid) = (1, gid.octets());
        write(&header)?;
        self.sa_gid = Some(gid);
        Ok(())
    }

    fn p_key_index(&mut self, chosen: Option<u16>) -> Result<u16> {
        let p_key = chosen.unwrap_or(DEFAULT_P_KEY);
        if let Some(&index) = self.p_keys.get(&p_key) {
            return Ok(index);
        }
        match (self.port.p_key_index(p_key), chosen) {
            (Some(index), _) => Ok(*self.p_keys.entry(p_key).or_insert(index)),
            // SMPs need no key, and must work before a subnet manager has filled the table.
            (None, None) => Ok(0),
            (None, Some(_)) => {
                let message = format!("{} has no permission in partition {p_key:#06x}", self.port);
                Err(Error::new(ErrorKind::PermissionDenied, message))
            }
        }
    }

    fn gid_index(&mut self, peer: Option<Gid>) -> Result<u8> {
        let Some(peer) = peer.filter(|_| self.is_ethernet) else { return Ok(0) };
        let scope = Scope::of(peer);
        let index = self.gids.get(&scope).copied().or_else(|| self.port.roce_gid_index(scope));
        let index = index.ok_or_else(|| {
            Error::invalid(format!("{} has no RoCE v2 address that can reach {peer}", self.port))
        })?;
        Ok(*self.gids.entry(scope).or_insert(index))
    }
}

pub(super) fn source(header: &Header) -> Address {
    let Header { p_key_index, gid_index, path_bits, .. } = *header;
    Address {
        gid: (header.has_gid != 0).then_some(Gid::new(header.gid)),
        queue_pair: header.queue_pair.get(),
        service_level: header.service_level,
        traffic_class: header.traffic_class,
        flow_label: header.flow_label.get(),
        ingress: Some(Ingress { p_key_index, gid_index, path_bits }),
        ..Lid::new(header.lid.get()).into()
    }
}
