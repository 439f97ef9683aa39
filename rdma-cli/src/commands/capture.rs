//! `rdmactl capture`

use std::error::Error;
use std::fmt;
use std::fs::File;
use std::io;
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

use pcap_file::pcap::{PcapHeader, PcapPacket, PcapTsResolution, PcapWriter};
use rdma_async::{
    BufferPool, Capabilities, CompletionQueue, CompletionQueueOptions, Device, ErrorKind, Fields,
    FrameOptions, Mac, ProtectionDomain, RawPacketPair, VlanTag, Wait,
};
use serde::Serialize;
use tokio::signal::unix::{SignalKind, signal};

use crate::output::{self, Format, print_status};
use crate::{Outcome, failure};

/// Receive offloads can merge frames into one with up to 64 KiB of IP packet, plus headers.
const LONGEST_FRAME: usize = 64 * 1024 + 64;
const TAG_LEN: usize = 4;

#[derive(clap::Args)]
pub struct Arguments {
    #[command(flatten)]
    format: Format,
    /// The network interface, such as eth0
    #[arg(short, long, value_name = "NAME")]
    interface: String,
    /// Stop after this many frames [default: at Ctrl-C]
    #[arg(short, long, value_name = "N")]
    count: Option<u64>,
    /// Also write the frames to a pcap file, with their tags in place. With `-`, write that to
    /// standard output in place of the lines
    #[arg(short, long, value_name = "FILE.pcap")]
    write: Option<PathBuf>,
    /// The device [default: $RDMA_DEVICE, or the interface's adapter if it can capture, or soft]
    #[arg(short, long, value_name = "NAME")]
    device: Option<String>,
}

pub async fn run(arguments: &Arguments) -> Outcome {
    let (mut interrupt, mut terminate) =
        (signal(SignalKind::interrupt())?, signal(SignalKind::terminate())?);
    let is_piped = arguments.write.as_ref().is_some_and(|path| path.as_os_str() == "-");
    let pipe = is_piped.then(|| output::binary("--write", arguments.format)).transpose()?;
    let pair = open(arguments)?;
    let pool = BufferPool::new(pair.domain(), LONGEST_FRAME, pair.receive_room())?;
    let mut file =
        arguments.write.as_deref().map(|path| PcapFile::create(path, pipe)).transpose()?;
    let (interface, device) = (arguments.interface.escape_debug(), pair.domain().device().name());
    let wanted = arguments.count.unwrap_or(u64::MAX);
    let mut left = wanted;
    let refill = || {
        (0..pair.receive_room())
            .try_for_each(|_| Ok::<_, rdma_async::Error>(pair.post_recv(pool.try_take()?)?))
    };
    refill()?;
    print_status(format_args!("capturing on {interface} with {device}"));
    while left > 0 {
        refill()?;
        let received = tokio::select! {
            received = pair.recv() => received,
            _ = interrupt.recv() => break,
            _ = terminate.recv() => break,
        };
        let completion = match received {
            Err(failure) if pair.error().is_none() => {
                print_status(failure);
                continue;
            }
            received => received?,
        };
        let time = completion.wall_clock().map(since_epoch);
        let (tag, buffer) = (completion.cvlan(), completion.into_buffer());
        let Some(frame) = buffer.as_deref().and_then(|bytes| Frame::split(bytes, tag)) else {
            continue;
        };
        if let Some(file) = &mut file {
            file.add(&frame, time.unwrap_or_else(|| since_epoch(SystemTime::now())))?;
        }
        if !is_piped {
            arguments.format.print(&frame.report(time))?;
        }
        left -= 1;
    }
    print_status(format_args!("frames captured: {}", wanted - left));
    Ok(())
}

fn since_epoch(time: SystemTime) -> Duration {
    time.duration_since(SystemTime::UNIX_EPOCH).unwrap_or_default()
}

fn open(arguments: &Arguments) -> rdma_async::Result<RawPacketPair> {
    let open_on = |device: &Device| {
        let fields = CompletionQueueOptions::new().require(Fields::CVLAN).want(Fields::WALL_CLOCK);
        let queue = CompletionQueue::new(device, &fields.wait(Wait::Sleep))?;
        let options = FrameOptions::new().interface(&arguments.interface).strip_cvlan(true);
        RawPacketPair::with_queue(&ProtectionDomain::new(device)?, &queue, &options.everything())
    };
    match &arguments.device {
        Some(name) => return open_on(&Device::open(name)?),
        None if std::env::var_os("RDMA_DEVICE").is_some() => return open_on(&Device::preferred()?),
        None => {}
    }
    let devices = Device::list().into_iter();
    let able =
        devices.filter(|device| device.capabilities().contains(Capabilities::CVLAN_STRIPPING));
    let has_interface = |pair: &rdma_async::Result<_>| {
        !pair.as_ref().is_err_and(|error| error.kind() == ErrorKind::NoDevice)
    };
    able.map(|device| open_on(&device))
        .find(has_interface)
        .unwrap_or_else(|| open_on(&Device::open(Device::SOFT)?))
}

/// A received frame, split at the place from which its VLAN tag was stripped.
struct Frame<'a> {
    destination: &'a [u8; 6],
    source: &'a [u8; 6],
    tag: Option<VlanTag>,
    rest: &'a [u8],
}

impl<'a> Frame<'a> {
    fn split(bytes: &'a [u8], tag: Option<VlanTag>) -> Option<Self> {
        let (destination, rest) = bytes.split_first_chunk()?;
        let (source, rest) = rest.split_first_chunk()?;
        Some(Self { destination, source, tag, rest })
    }

    fn as_sent(&self) -> Vec<u8> {
        let tag = self.tag.iter().flat_map(|tag| [VlanTag::ETHER_TYPE, tag.tci()]);
        let tag: Vec<_> = tag.flat_map(u16::to_be_bytes).collect();
        [self.destination, self.source, &tag[..], self.rest].concat()
    }

    fn report(&self, time: Option<Duration>) -> Report {
        Report {
            length: 12 + self.tag.map_or(0, |_| TAG_LEN) + self.rest.len(),
            source: Mac::new(*self.source).to_string(),
            destination: Mac::new(*self.destination).to_string(),
            timestamp_ns: time.map(|time| time.as_nanos() as u64),
            cvlan: self.tag.map(|tag| TagReport {
                id: tag.id(),
                priority: tag.priority(),
                drop_eligible: tag.is_drop_eligible(),
            }),
        }
    }
}

/// A pcap file and its path. Writes are unbuffered, so the file is complete however the command
/// ends.
struct PcapFile<'a>(PcapWriter<File>, &'a Path);

impl<'a> PcapFile<'a> {
    /// Writes to `pipe` if there is one, and otherwise creates the file.
    fn create(path: &'a Path, pipe: Option<File>) -> failure::Result<Self> {
        let (snaplen, ts_resolution) =
            ((LONGEST_FRAME + TAG_LEN) as u32, PcapTsResolution::NanoSecond);
        let header = PcapHeader { snaplen, ts_resolution, ..PcapHeader::default() };
        let file = pipe
            .map_or_else(|| File::create(path), Ok)
            .map_err(|error| cannot_write(path, &error))?;
        let writer =
            PcapWriter::with_header(file, header).map_err(|error| cannot_write(path, &error))?;
        Ok(Self(writer, path))
    }

    fn add(&mut self, frame: &Frame<'_>, time: Duration) -> Outcome {
        let bytes = frame.as_sent();
        let packet = PcapPacket::new(time, bytes.len() as u32, bytes)?;
        self.0.write_packet(&packet).map_err(|error| cannot_write(self.1, &error))?;
        Ok(())
    }
}

fn cannot_write(path: &Path, error: &(dyn Error + 'static)) -> failure::Error {
    let cause = error.source().unwrap_or(error);
    match cause.downcast_ref().map(io::Error::kind) {
        Some(io::ErrorKind::BrokenPipe) if path.as_os_str() == "-" => output::Closed.into(),
        _ => format!("cannot write {path:?}: {cause}").into(),
    }
}

#[derive(Serialize)]
struct Report {
    /// The length on the wire, including the tag but not the checksum.
    length: usize,
    source: String,
    destination: String,
    timestamp_ns: Option<u64>,
    cvlan: Option<TagReport>,
}

#[derive(Serialize)]
struct TagReport {
    id: u16,
    priority: u8,
    drop_eligible: bool,
}

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if let Some(time) = self.timestamp_ns.map(Duration::from_nanos) {
            write!(f, "{}.{:09} ", time.as_secs(), time.subsec_nanos())?;
        }
        write!(f, "{} > {}, {} bytes", self.source, self.destination, self.length)?;
        let Some(TagReport { id, priority, drop_eligible }) = self.cvlan else { return Ok(()) };
        let droppable = if drop_eligible { ", drop-eligible" } else { "" };
        write!(f, ", VLAN {id}, priority {priority}{droppable}")
    }
}
