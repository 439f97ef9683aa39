//! The flags that `ping`, `bench` and `copy` share: how their packets enter the network.

use std::net::IpAddr;

use rdma_async::ConnectionOptions;

#[derive(Clone, Copy, clap::Args)]
pub struct Network {
    /// The IP type of service of this end's packets, from 0 to 255: the DSCP times 4, plus 2 for
    /// ECN. A server without it takes its client's
    #[arg(long, value_name = "CLASS", value_parser = traffic_class)]
    pub traffic_class: Option<u8>,
    /// The address of this host to connect from, and with it the adapter [default: by route]
    #[arg(long, value_name = "ADDR", conflicts_with = "listen")]
    pub from: Option<IpAddr>,
}

impl Network {
    /// The default options, with what the flags ask for.
    pub fn options(self) -> ConnectionOptions {
        let options = ConnectionOptions::new();
        let options =
            self.traffic_class.into_iter().fold(options, ConnectionOptions::traffic_class);
        self.from.into_iter().fold(options, ConnectionOptions::local_address)
    }
}

/// Packet captures and switch manuals give the class in hexadecimal as often as in decimal.
fn traffic_class(text: &str) -> Result<u8, &'static str> {
    let text = text.trim().to_ascii_lowercase();
    let class = text.strip_prefix("0x").map_or(text.parse(), |hex| u8::from_str_radix(hex, 16));
    class.map_err(|_| "give a number from 0 to 255, such as 106 or 0x6a")
}
