//! Sends tagged frames, and shows the cvlan and the timestamps that their completions carry.
//!
//! It needs `CAP_NET_RAW`, which a network namespace of your own gives:
//!
//! ```sh
//! cargo build --example vlan_tags
//! unshare -Urn sh -c 'ip link set lo up && target/debug/examples/vlan_tags lo lo'
//! ```

use std::error::Error;

use clap::Parser;
use rdma_async::{
    CompletionQueue, CompletionQueueOptions, Device, Fields, FrameOptions, Mac, ProtectionDomain,
    RawPacketPair, VlanTag,
};

const DESTINATION: Mac = Mac::new([2, 0, 0, 0, 0, 2]);
const SOURCE: Mac = Mac::new([2, 0, 0, 0, 0, 1]);
/// Set aside by IEEE for experiments.
const ETHER_TYPE: u16 = 0x88b5;

/// Sends three frames out of one interface, and takes them in at another.
#[derive(Parser)]
struct Arguments {
    from: String,
    to: String,
}

#[tokio::main(flavor = "current_thread")]
async fn main() -> Result<(), Box<dyn Error>> {
    let Arguments { from, to } = Arguments::parse();
    let device = Device::preferred()?;
    let clock = device.clock().ok_or("the device has no clock")?;
    let domain = ProtectionDomain::new(&device)?;
    let fields = CompletionQueueOptions::new().require(Fields::CVLAN | Fields::TIMESTAMP);
    let queue = CompletionQueue::new(&device, &fields)?;
    let sender = RawPacketPair::with_queue(&domain, &queue, &FrameOptions::new().interface(from))?;
    let options = FrameOptions::new().interface(to).destination(DESTINATION).strip_cvlan(true);
    let receiver = RawPacketPair::with_queue(&domain, &queue, &options)?;

    for tag in [Some(VlanTag::new(100, 5, true)?), Some(VlanTag::new(0, 3, false)?), None] {
        let mut bytes = [DESTINATION.octets(), SOURCE.octets()].concat();
        let words = tag.iter().flat_map(|tag| [VlanTag::ETHER_TYPE, tag.tci()]).chain([ETHER_TYPE]);
        bytes.extend(words.flat_map(u16::to_be_bytes).chain([0; 46]));
        let mut frame = domain.allocate(bytes.len())?;
        frame.copy_from(&bytes)?;

        receiver.post_recv(domain.allocate(2048)?)?;
        let before = clock.now()?;
        sender.send(frame).await?;
        let completion = receiver.recv().await?;
        let arrival = completion.timestamp().ok_or("a required field is missing")?;
        let tag = completion.cvlan().map_or("untagged".to_owned(), |tag| tag.to_string());
        println!(
            "{tag}: {} bytes after {:?}",
            completion.byte_len(),
            clock.between(before, arrival)
        );
    }
    Ok(())
}
