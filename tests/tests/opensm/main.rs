//! `rdma-mad` and `rdmactl` against real OpenSM on the ibsim simulator, each test on a subnet of its
//! own. Host N has port GUID 0x100000 + 2N - 1.

mod commands;
mod events;
mod faults;
mod fields;
mod nodes;
mod operating;
mod records;

use rdma_mad::{Client, Guid, Lid};

fn guid(host: u64) -> Guid {
    Guid::new(0x10_0000 + 2 * host - 1)
}

/// Leaves come before spines.
fn switch_guid(index: u64) -> Guid {
    Guid::new(0x20_0000 + index)
}

async fn lid(client: &Client, guid: Guid) -> Lid {
    client.node_record(guid).await.unwrap().lid()
}
