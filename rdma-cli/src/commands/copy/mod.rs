//! `rdmactl copy`: one file, written into a small window of the receiver's memory.

mod files;
mod protocol;
mod rails;
mod receive;
mod send;

use std::fmt::{self, Display};
use std::net::SocketAddr;
use std::path::PathBuf;
use std::time::Duration;

use indicatif::{HumanBytes, ProgressBar, ProgressFinish, ProgressStyle};
use rdma_async::Device;
use serde::Serialize;

use self::files::Output;
use super::network::{self, Network};
use super::rails::RailsReport;
use crate::Outcome;
use crate::failure::{Error, Result};
use crate::interrupt::Interrupt;
use crate::output::{self, Format, print_status};
use crate::values::address::Endpoint;

#[derive(clap::Args)]
#[command(override_usage = "rdmactl copy [OPTIONS] <FILE> <ADDR[:PORT]>...\n       \
                            rdmactl copy [OPTIONS] --listen <ADDR[:PORT]> --output <FILE>")]
pub struct Arguments {
    /// The file to send
    #[arg(required_unless_present_any = ["listen", "output"], requires = "receiver")]
    #[arg(conflicts_with_all = ["listen", "output"])]
    file: Option<PathBuf>,
    /// Where the receiver listens. The port is 7471 by default. Several addresses are rails to the
    /// one receiver, and the copy goes on while any of them works
    #[arg(value_name = "ADDR[:PORT]", value_parser = network::remote)]
    receiver: Vec<Endpoint>,
    /// Receive one file at this address, from whoever sends first. A port alone means every IPv4
    /// address. Repeat this for several addresses
    #[arg(long, value_name = "ADDR[:PORT]", requires = "output", value_parser = network::local)]
    listen: Vec<Endpoint>,
    /// Where the received file goes. It appears, or is replaced, only when complete and checked.
    /// With `-`, it goes to standard output as it arrives
    #[arg(short, long, value_name = "FILE", requires = "listen")]
    output: Option<PathBuf>,
    #[command(flatten)]
    format: Format,
    #[command(flatten)]
    network: Network,
}

pub async fn run(
    Arguments { file, receiver, listen, output, format, network }: Arguments,
) -> Outcome {
    // An end that is only waiting sends nothing, so it needs the keep-alive to notice that its peer
    // has died.
    let options = network.options()?.keep_alive(Some(Duration::from_secs(1)));
    let is_piped = output.as_ref().is_some_and(|path| path.as_os_str() == "-");
    let interrupt = Interrupt::catch()?;
    let copying = async {
        match (file, output) {
            (Some(file), None) => match &network.servers(&receiver)?[..] {
                [receiver] => send::run(&file, receiver, options).await,
                rails => rails::send(&file, rails, options).await,
            },
            (None, Some(path)) => {
                let output = if is_piped {
                    Output::stream(output::binary("--output", format)?)
                } else {
                    Output::create(&path)?
                };
                receive::run(&listen, output, options).await
            }
            _ => unreachable!("clap requires one pair of arguments"),
        }
    };
    // On Ctrl-C the future is dropped, which disconnects the peer at once and removes any
    // unfinished file.
    let report = interrupt.unless_arrived(copying).await.ok_or("interrupted")??;
    if is_piped {
        print_status(report);
        return Ok(());
    }
    format.print(&report)
}

/// Counts bytes, and shows them if standard error is a terminal.
struct Progress(ProgressBar);

impl Progress {
    fn new(len: u64) -> Result<Self> {
        let style =
            ProgressStyle::with_template("{wide_bar} {bytes}/{total_bytes} {bytes_per_sec} {eta}")?;
        Ok(Self(ProgressBar::new(len).with_style(style).with_finish(ProgressFinish::AndClear)))
    }

    fn advance(&self, bytes: usize) {
        self.0.inc(bytes as u64);
    }

    /// Says how far a failed copy got.
    fn explain(&self, verb: &str, peer: SocketAddr, cause: impl Display) -> String {
        let (done, len) = (self.0.position(), self.0.length().unwrap_or(0));
        format!("{verb} {peer} failed after {done} of {len} bytes: {cause}")
    }

    fn report(self, peer: SocketAddr, device: &Device, checksum: u32) -> Report {
        Report {
            bytes: self.0.position(),
            seconds: self.0.elapsed().as_secs_f64(),
            crc32: format!("{checksum:08x}"),
            peer,
            device: device.name().to_owned(),
            rails: RailsReport::default(),
        }
    }
}

#[derive(Serialize)]
struct Report {
    bytes: u64,
    seconds: f64,
    crc32: String,
    peer: SocketAddr,
    device: String,
    #[serde(skip_serializing_if = "RailsReport::is_empty")]
    rails: RailsReport,
}

impl Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { bytes, seconds, crc32, device, rails, .. } = self;
        let rate = HumanBytes((*bytes as f64 / seconds) as u64);
        write!(
            f,
            "copied {bytes} bytes in {seconds:.2} s ({rate}/s) on {device}, CRC-32 {crc32}{rails}"
        )
    }
}
