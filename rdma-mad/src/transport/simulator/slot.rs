//! ibsim's control socket, which lends each client one of ten slots.

use std::io;
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixDatagram};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Mutex, PoisonError};
use std::time::Duration;

use rustix::net::SendFlags;
use zerocopy::{FromBytes, FromZeros, Immutable, IntoBytes};

use crate::attributes::PortInfo;
use crate::error::{Error, ErrorKind, Result};

const MAGIC: u32 = 0xdead_beef;
const REFUSED: u32 = 0;
const CONNECT: u32 = 1;
const DISCONNECT: u32 = 2;
const GET_PORT_INFO: u32 = 8;

const CONTROL_TIMEOUT: Duration = Duration::from_secs(5);
/// The longest simulator name that, with its suffix, fits in a Unix socket address.
const MAX_NAME_LEN: usize = 90;

/// A request or its reply, in host order.
#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct Control {
    magic: u32,
    slot: u32,
    kind: u32,
    length: u32,
    data: [u8; 64],
}

impl Control {
    fn new(kind: u32, slot: u32, data: &[u8]) -> Self {
        let mut control = Self { magic: MAGIC, slot, kind, length: 64, data: [0; 64] };
        control.data[..data.len()].copy_from_slice(data);
        control
    }
}

#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct Connect {
    /// In the request, the number in the names of the client's sockets. In the reply, the slot.
    number: u32,
    queue_pair: u32,
    /// ibsim delivers requests only to a client that claims here to be its node's subnet manager.
    /// The claim does not show in the port's capabilities.
    takes_requests: u32,
    node: [u8; 32],
}

/// One of ibsim's client slots. It must be released explicitly, because ibsim does not notice that
/// a client has gone.
pub(super) struct Slot {
    pub simulator: String,
    pub node: String,
    number: u32,
    control: UnixDatagram,
    /// Held from each control request until its reply, so that callers do not take each other's
    /// replies.
    exchange_lock: Mutex<()>,
    is_held: AtomicBool,
}

impl Slot {
    /// Returns the slot and its socket for datagrams. An empty `node` is the simulator's first.
    pub fn acquire(
        simulator: &str,
        node: &str,
        takes_requests: bool,
    ) -> Result<(Self, UnixDatagram)> {
        if let Some(taken) = Self::try_acquire(simulator, node, takes_requests)? {
            return Ok(taken);
        }
        // ibsim does not say why it refused. To find out, make a request that it grants whenever it
        // has a free slot.
        let Some((probe, _socket)) = Self::try_acquire(simulator, "", false)? else {
            return Err(Error::new(
                ErrorKind::InUse,
                "all 10 of ibsim's slots are taken; in its console `Attached` lists them, and \
                 `X SLOT` frees one whose client was killed",
            ));
        };
        probe.release();
        Err(if takes_requests {
            let message = format!(
                "ibsim lets one client on each node take requests, and on {node:?} a subnet \
                 manager or another listener does; use another node"
            );
            Error::new(ErrorKind::InUse, message)
        } else {
            Error::new(ErrorKind::NoDevice, format!("ibsim has no node named {node:?}"))
        })
    }

    /// Asks for a slot once. Returns `None` if ibsim refuses.
    fn try_acquire(
        simulator: &str,
        node: &str,
        takes_requests: bool,
    ) -> Result<Option<(Self, UnixDatagram)>> {
        let mut request = Connect::new_zeroed();
        check_name("a simulator's socket name", simulator, MAX_NAME_LEN)?;
        check_name("a simulated node's name", node, request.node.len() - 1)?;
        request.number = fastrand::u32(1..=i32::MAX.cast_unsigned());
        request.takes_requests = takes_requests.into();
        request.node[..node.len()].copy_from_slice(node.as_bytes());

        let name = |role: &str| SocketAddr::from_abstract_name(format!("{simulator}:{role}\0"));
        let connect = || {
            // Bind the data socket first: ibsim aborts if it is missing when a slot is granted.
            let data = UnixDatagram::bind_addr(&name(&format!("in{}", request.number))?)?;
            let control = UnixDatagram::bind_addr(&name(&format!("ctl{}", request.number))?)?;
            control.connect_addr(&name("ctl")?)?;
            control.set_read_timeout(Some(CONTROL_TIMEOUT))?;
            control.set_write_timeout(Some(CONTROL_TIMEOUT))?;
            let reply = exchange(&control, &Control::new(CONNECT, 0, request.as_bytes()))?;
            let Some(Ok((granted, _))) = reply.as_ref().map(|r| Connect::read_from_prefix(r))
            else {
                return Ok(None);
            };
            let node = granted.node.split(|&byte| byte == 0).next().unwrap_or_default();
            let slot = Self {
                simulator: simulator.to_owned(),
                node: String::from_utf8_lossy(node).into_owned(),
                number: granted.number,
                control,
                exchange_lock: Mutex::new(()),
                is_held: AtomicBool::new(true),
            };
            data.connect_addr(&name(&format!("out{}", slot.number))?)?;
            data.set_nonblocking(true)?;
            Ok(Some((slot, data)))
        };
        connect().map_err(|error: io::Error| match error.kind() {
            io::ErrorKind::WouldBlock => unresponsive(simulator),
            _ => Error::os(
                ErrorKind::NoDevice,
                format_args!("reach the simulator {simulator:?}"),
                error,
                "start ibsim with that name in IBSIM_SOCKNAME",
            ),
        })
    }

    pub fn port_info(&self) -> Result<PortInfo> {
        let _guard = self.exchange_lock.lock().unwrap_or_else(PoisonError::into_inner);
        if !self.is_held.load(Ordering::Acquire) {
            return Err(Error::shutdown());
        }
        match exchange(&self.control, &Control::new(GET_PORT_INFO, self.number, &[])) {
            Ok(reply) => PortInfo::from_bytes(reply.as_ref().map_or(&[], |data| data)),
            Err(error) if error.kind() == io::ErrorKind::WouldBlock => {
                Err(unresponsive(&self.simulator))
            }
            Err(error) => Err(self.lost(error)),
        }
    }

    pub fn lost(&self, error: io::Error) -> Error {
        let action = format_args!("reach the simulator {:?} any more", self.simulator);
        Error::os(ErrorKind::DeviceLost, action, error, "")
    }

    /// Releases the slot, and waits until ibsim has confirmed that.
    pub fn release(&self) {
        let _guard = self.exchange_lock.lock().unwrap_or_else(PoisonError::into_inner);
        if self.is_held.swap(false, Ordering::AcqRel) {
            // This fails only if the simulator has gone, and then so has the slot.
            _ = exchange(&self.control, &Control::new(DISCONNECT, self.number, &[]));
        }
    }

    pub fn release_without_waiting(&self) {
        if self.is_held.swap(false, Ordering::AcqRel) {
            let request = Control::new(DISCONNECT, self.number, &[]);
            _ = rustix::net::send(&self.control, request.as_bytes(), SendFlags::DONTWAIT);
        }
    }
}

impl Drop for Slot {
    fn drop(&mut self) {
        self.release_without_waiting();
    }
}

/// Sends a control request, and returns the reply's data, or `None` if ibsim refuses.
fn exchange(control: &UnixDatagram, request: &Control) -> io::Result<Option<[u8; 64]>> {
    retry_on_interrupt(|| control.send(request.as_bytes()))?;
    loop {
        let mut reply = Control::new_zeroed();
        retry_on_interrupt(|| control.recv(reply.as_mut_bytes()))?;
        match reply.kind {
            REFUSED => return Ok(None),
            kind if kind == request.kind => return Ok(Some(reply.data)),
            _ => {} // The late reply to an earlier request.
        }
    }
}

/// A signal interrupts a call on a socket that has a timeout, even with `SA_RESTART`.
fn retry_on_interrupt(mut call: impl FnMut() -> io::Result<usize>) -> io::Result<usize> {
    loop {
        match call() {
            Err(error) if error.kind() == io::ErrorKind::Interrupted => {}
            result => return result,
        }
    }
}

fn check_name(what: &str, name: &str, limit: usize) -> Result<()> {
    if name.len() > limit || name.contains('\0') {
        return Err(Error::invalid(format!("{what} has at most {limit} bytes, and no NUL")));
    }
    Ok(())
}

fn unresponsive(simulator: &str) -> Error {
    let message = format!(
        "timed out: the simulator {simulator:?} gave no answer in {CONTROL_TIMEOUT:?}; is it started, \
         as `ibsim -s` does?"
    );
    Error::new(ErrorKind::TimedOut, message)
}
