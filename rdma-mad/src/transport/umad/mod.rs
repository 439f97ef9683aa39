//! The kernel's `/dev/infiniband/umadN` devices. The kernel does RMPP, and times requests out.

mod abi;
mod addressing;
mod sysfs;
#[cfg(test)]
mod tests;

use std::fs::File;
use std::io::{self, Read, Write};
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use rdma_core::Device;
use rustc_hash::FxHashMap;
use rustix::fs::OFlags;
use rustix::io::Errno;
use zerocopy::{FromBytes, IntoBytes};

use self::abi::{HEADER_LEN, Header, Registration};
use self::addressing::Addressing;
use self::sysfs::SysfsPort;
use super::paired::Paired;
use super::{Incoming, LocalPort, Port, Transport};
use crate::error::{Error, ErrorKind, Result};
use crate::message::{Address, Class, Message, Method};

/// Enough for any single datagram, including Omni-Path's larger ones.
const BUFFER_LEN: usize = HEADER_LEN + 2048;
/// How many times the kernel retransmits an unacknowledged segment of a table.
const RMPP_RETRIES: u32 = 3;

pub(crate) fn open(
    device: Option<&str>,
    number: Option<u8>,
) -> Result<(Arc<dyn Port>, Box<dyn Transport>)> {
    let from_environment = std::env::var("RDMA_DEVICE").ok().filter(|name| !name.is_empty());
    let device = match device.or(from_environment.as_deref()) {
        Some(Device::SOFT) => return Err(Error::ethernet("the embedded device's port")),
        Some("verbs") => None,
        device => device,
    };
    let classes = Path::new("/sys/class");
    let (port, smi) = SysfsPort::choose(classes, device, number)?.pair(classes);
    let open = |port: &SysfsPort| Ok(Box::new(Umad::open(port)?) as Box<dyn Transport>);
    let transport = match smi {
        Some(smi) => Box::new(Paired::new(open(&port)?, open(&smi))?),
        None => open(&port)?,
    };
    Ok((Arc::new(port), transport))
}

impl Port for SysfsPort {
    fn describe(&self) -> Result<LocalPort> {
        SysfsPort::describe(self)
    }

    fn listen(&self, class: Class, methods: &[Method]) -> Result<Box<dyn Transport>> {
        let mut transport = Umad::open(self)?;
        let mask = methods.iter().fold(0, |mask, method| mask | 1 << (method.code() & 0x7f));
        transport.register(class, mask)?;
        Ok(Box::new(transport))
    }
}

struct Umad {
    file: File,
    port: SysfsPort,
    addressing: Addressing,
    agents: FxHashMap<Class, u32>,
    buffer: Vec<u8>,
}

impl Umad {
    fn open(port: &SysfsPort) -> Result<Self> {
        let path = Path::new("/dev/infiniband").join(&port.node);
        let nonblocking = OFlags::NONBLOCK.bits().cast_signed();
        let file = File::options().read(true).write(true).custom_flags(nonblocking).open(&path);
        let file = file.map_err(|error| {
            let (kind, remedy) = match error.kind() {
                io::ErrorKind::PermissionDenied => {
                    (ErrorKind::PermissionDenied, "run as root, or get permission to write to it")
                }
                io::ErrorKind::NotFound => (ErrorKind::NoDevice, "a container must be given it"),
                _ => (ErrorKind::Other, ""),
            };
            Error::os(kind, format_args!("open {}", path.display()), error, remedy)
        })?;
        Ok(Self {
            file,
            port: port.clone(),
            addressing: Addressing::new(port.clone()),
            agents: FxHashMap::default(),
            buffer: vec![0; BUFFER_LEN],
        })
    }

    fn register(&mut self, class: Class, methods: u128) -> Result<u32> {
        let registration = Registration {
            queue_pair: (!class.is_smp()).into(),
            class: class.id,
            class_version: class.version,
            methods: [methods as u64, (methods >> 64) as u64],
            oui: class.oui,
            rmpp_version: class.has_rmpp().into(),
            ..Registration::default()
        };
        let agent = abi::register(&self.file, registration).map_err(|error| {
            let (kind, remedy) = match Errno::from_io_error(&error) {
                Some(Errno::PIPE | Errno::NODEV) => return self.port.removed(),
                Some(Errno::INVAL) if class.has_oui() && class.oui == 0 => {
                    (ErrorKind::InvalidInput, "the class needs an OUI")
                }
                Some(Errno::INVAL) if methods != 0 => {
                    (ErrorKind::InUse, "another program may already take these requests")
                }
                Some(Errno::INVAL | Errno::PROTONOSUPPORT) => (ErrorKind::Unsupported, ""),
                Some(Errno::ACCESS | Errno::PERM) => (ErrorKind::PermissionDenied, ""),
                Some(Errno::NOMEM) => (ErrorKind::Other, "a client can use at most 32 classes"),
                _ => (ErrorKind::Other, ""),
            };
            let action = format_args!("register class {:#04x} on {}", class.id, self.port);
            Error::os(kind, action, error, remedy)
        })?;
        self.agents.insert(class, agent);
        Ok(agent)
    }

    /// Reads the next message, preceded by its umad header.
    fn read(&mut self) -> io::Result<Vec<u8>> {
        match self.file.read(&mut self.buffer) {
            Ok(len) => Ok(self.buffer[..len].to_vec()),
            // The message is longer than the buffer. The kernel keeps it queued, and has filled in
            // the header, which gives its length.
            Err(error) if Errno::from_io_error(&error) == Some(Errno::NOSPC) => {
                let (header, _) = Header::read_from_prefix(&self.buffer).map_err(|_| error)?;
                let mut whole = vec![0; header.length as usize];
                let len = self.file.read(&mut whole)?;
                whole.truncate(len);
                Ok(whole)
            }
            Err(error) => Err(error),
        }
    }
}

impl Transport for Umad {
    fn send(
        &mut self,
        class: Class,
        to: &Address,
        datagram: &[u8],
        timeout: Option<Duration>,
    ) -> Result<()> {
        let header = Header {
            // With a timeout of zero, the kernel would discard the reply.
            timeout_ms: timeout.map_or(0, |timeout| timeout.as_millis().max(1) as u32),
            retries: if timeout.is_some() { 0 } else { RMPP_RETRIES },
            ..self.addressing.header(class, to)?
        };
        let agent = match self.agents.get(&class) {
            Some(&agent) => agent,
            None => self.register(class, 0)?,
        };
        let write = |header: &Header| self.file.write_all(&[header.as_bytes(), datagram].concat());
        match self.addressing.write(class, Header { agent, ..header }, write) {
            Ok(()) => Ok(()),
            Err(error) => match Errno::from_io_error(&error) {
                Some(Errno::AGAIN | Errno::NOMEM) => Ok(()),
                Some(Errno::IO | Errno::NODEV) => Err(self.port.removed()),
                _ => Err(Error::os(ErrorKind::Other, format_args!("send to {to}"), error, "")),
            },
        }
    }

    fn receive(&mut self) -> Result<Option<Incoming>> {
        let mut bytes = match self.read() {
            Ok(bytes) => bytes,
            Err(error) if error.kind() == io::ErrorKind::WouldBlock => return Ok(None),
            Err(error) => {
                let action = format_args!("read from {}", self.port);
                return Err(Error::os(ErrorKind::DeviceLost, action, error, "was it removed?"));
            }
        };
        let Ok((header, _)) = Header::read_from_prefix(&bytes) else {
            return Ok(Some(Incoming::Malformed));
        };
        let timed_out = header.status != 0;
        if timed_out {
            // A new subnet manager may have rewritten the port's tables.
            self.addressing.clear_cache();
        }
        bytes.drain(..HEADER_LEN);
        Ok(Some(Incoming::new(Message::new(bytes, addressing::source(&header)), timed_out)))
    }
}

impl AsFd for Umad {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.file.as_fd()
    }
}
