//! What `ping`, `bench` and `copy` share: their flags for the network, connecting, and telling each
//! other's clients apart.

use std::fmt;
use std::time::Duration;

use rdma_async::{Connection, ConnectionOptions, Device, DeviceChoice};

use crate::failure::{Result, Usage};
use crate::output::{escape, print_status};
use crate::values::address::{self, Endpoint, ZonedIp};
use crate::values::{number, time};

/// The port of `bench` and `copy`, unless an address has its own.
const DEFAULT_PORT: u16 = 7471;

#[derive(Clone, clap::Args)]
pub struct Network {
    /// The device [default: $RDMA_DEVICE, or by route]
    #[arg(short, long, value_name = "NAME")]
    device: Option<String>,
    /// The IP type of service of this end's packets, from 0 to 255: the DSCP times 4, plus 2 for
    /// ECN. A server without it takes its client's
    #[arg(long, value_name = "CLASS", value_parser = traffic_class)]
    pub traffic_class: Option<u8>,
    /// The address of this host to connect from, and with it the adapter [default: by route]
    #[arg(long, value_name = "ADDR", conflicts_with = "listen", value_parser = address::zoned_ip)]
    from: Option<ZonedIp>,
    /// How long connecting may take; a bare number is seconds [default: 10s]
    #[arg(long, value_name = "TIME", value_parser = time::timeout)]
    connect_timeout: Option<Duration>,
    /// How long the peer may be silent before it counts as lost; a bare number is seconds
    /// [default: 3s]
    #[arg(long, value_name = "TIME", value_parser = time::timeout)]
    pub peer_timeout: Option<Duration>,
}

impl Network {
    pub fn device(&self) -> Result<Option<Device>> {
        Ok(self.device.as_deref().map(Device::open).transpose()?)
    }

    /// The server to connect to, through the interface of `--from` if that names one. Prints a
    /// remark if its address could have meant another.
    pub fn server(&self, typed: &Endpoint) -> Result<Endpoint> {
        typed.remark.iter().for_each(print_status);
        let Some(zone) = self.from.and_then(|from| from.zone) else { return Ok(typed.clone()) };
        typed.in_zone(zone).ok_or_else(|| {
            let problem = "--from names an interface, so the server must be an IPv6 address on it";
            Usage(problem.into()).into()
        })
    }

    pub fn servers(&self, typed: &[Endpoint]) -> Result<Vec<Endpoint>> {
        typed.iter().map(|address| self.server(address)).collect()
    }

    /// The default options, with what the flags ask for.
    pub fn options(&self) -> Result<ConnectionOptions> {
        let mut options = ConnectionOptions::new();
        options = self
            .device()?
            .map(DeviceChoice::Device)
            .into_iter()
            .fold(options, ConnectionOptions::device);
        options = self.traffic_class.into_iter().fold(options, ConnectionOptions::traffic_class);
        options =
            self.from.iter().map(|from| from.ip).fold(options, ConnectionOptions::local_address);
        options =
            self.connect_timeout.into_iter().fold(options, ConnectionOptions::connect_timeout);
        Ok(self.peer_timeout.into_iter().fold(options, ConnectionOptions::peer_timeout))
    }
}

/// Packet captures and switch manuals give the class in hexadecimal as often as in decimal.
fn traffic_class(text: &str) -> std::result::Result<u8, &'static str> {
    let class = number(text).and_then(|class| class.try_into().ok());
    class.ok_or("give a number from 0 to 255, such as 106 or 0x6a")
}

pub fn remote(text: &str) -> std::result::Result<Endpoint, String> {
    Endpoint::remote(text, DEFAULT_PORT)
}

pub fn local(text: &str) -> std::result::Result<Endpoint, String> {
    Endpoint::local(text, DEFAULT_PORT)
}

/// Connects, and quotes the reason if the server refuses with one.
pub async fn connect(server: &Endpoint, options: &ConnectionOptions) -> Result<Connection> {
    Connection::connect_with(server.to_string(), options).await.map_err(|error| {
        let reason = String::from_utf8_lossy(error.rejection_data().unwrap_or_default());
        match reason.trim_end_matches('\0') {
            "" => error.into(),
            reason => format!("{server} refused the connection: {}", escape(reason)).into(),
        }
    })
}

/// One of the commands that connect to each other.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Program {
    Ping,
    Bench,
    Copy,
}

impl Program {
    /// Checks that a request with this private data could come from a client of this command, and
    /// otherwise returns the reason to refuse it. The clients of `bench` and `copy` start theirs
    /// with a magic number, and ping's send none.
    pub fn check_client(self, private_data: &[u8]) -> std::result::Result<(), String> {
        let client = match private_data {
            [b'r', b'd', b'b', ..] => Self::Bench,
            [b'R', b'D', b'C', b'P', ..] => Self::Copy,
            _ => Self::Ping,
        };
        match client {
            _ if client == self => Ok(()),
            Self::Ping => Err(format!("the server is {self}, and the client is another command")),
            _ => Err(format!("the server is {self}, and the client is {client}")),
        }
    }
}

impl fmt::Display for Program {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "`rdmactl {}`", ["ping", "bench", "copy"][*self as usize])
    }
}
