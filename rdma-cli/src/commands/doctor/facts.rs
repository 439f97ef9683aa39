//! What the doctor looks at. It changes nothing, and its only traffic is on loopback.

use std::fs;
use std::path::Path;

use rdma_async::{
    Connection, ConnectionOptions, DataPath, Device, DeviceChoice, LinkLayer, Listener, PortState,
    Provider, Result, SharedMemory,
};
use rustix::fs::{Access, access};
use rustix::io::Errno;
use rustix::process::{Resource, getrlimit};
use rustix::thread::{CapabilitySet, capabilities};

pub struct Facts {
    pub libraries: Result<()>,
    pub missing_modules: Vec<&'static str>,
    /// The kernel's adapters, with their ports if they can be opened.
    pub adapters: Vec<(String, Result<Vec<PortFacts>>)>,
    /// One entry for each adapter that can be opened.
    pub drivers: Vec<DriverFacts>,
    /// The release of rdma-core that libibverbs is from, if its file's name tells.
    pub rdma_core: Option<u32>,
    /// The device files that the kernel offers, and why each cannot be used.
    pub files: Vec<(String, Option<Errno>)>,
    /// The limit on locked memory in bytes, or `None` if it is unlimited.
    pub locked_memory: Option<u64>,
    /// `net.core.rmem_max` and `wmem_max`, where this namespace shows them.
    pub socket_buffers: Option<(u64, u64)>,
    /// Whether the embedded provider works over UDP.
    pub embedded: Result<()>,
    /// The path that a local connection takes by default.
    pub local_path: Result<DataPath>,
}

pub struct DriverFacts {
    pub adapter: String,
    pub vendor_id: Option<u32>,
    /// Whether the adapter can listen and connect here.
    pub connections: Result<()>,
}

pub struct PortFacts {
    pub number: u8,
    pub state: PortState,
    pub link_layer: LinkLayer,
    pub has_gids: bool,
}

/// Each module, and what appears under `/sys/class` once it is loaded or built in.
const MODULES: [(&str, &str); 3] =
    [("ib_core", "infiniband"), ("ib_uverbs", "infiniband_verbs"), ("rdma_ucm", "misc/rdma_cm")];

pub async fn gather() -> Facts {
    let has = |class: &str| Path::new("/sys/class").join(class).exists();
    let verbs_files = names_in("infiniband_verbs").filter(|name| name.starts_with("uverbs"));
    let file = |name| {
        let path = format!("/dev/infiniband/{name}");
        let problem = access(&path, Access::READ_OK | Access::WRITE_OK).err();
        (path, problem)
    };
    let may_lock_all =
        capabilities(None).is_ok_and(|sets| sets.effective.contains(CapabilitySet::IPC_LOCK));
    Facts {
        libraries: Provider::Verbs.load(),
        missing_modules: MODULES.iter().filter(|m| !has(m.1)).map(|m| m.0).collect(),
        adapters: names_in("infiniband").map(|name| (name.clone(), ports(&name))).collect(),
        drivers: names_in("infiniband").filter_map(driver).collect(),
        rdma_core: fs::read_to_string("/proc/self/maps")
            .ok()
            .as_deref()
            .and_then(rdma_core_release),
        files: verbs_files.chain(has("misc/rdma_cm").then(|| "rdma_cm".into())).map(file).collect(),
        locked_memory: getrlimit(Resource::Memlock).current.filter(|_| !may_lock_all),
        socket_buffers: setting("rmem_max").zip(setting("wmem_max")),
        embedded: message_over_loopback(SharedMemory::Off).await.map(drop),
        local_path: message_over_loopback(SharedMemory::default()).await,
    }
}

fn names_in(class: &str) -> impl Iterator<Item = String> {
    let entries = fs::read_dir(Path::new("/sys/class").join(class)).into_iter().flatten().flatten();
    let mut names: Vec<_> = entries.map(|e| e.file_name().to_string_lossy().into_owned()).collect();
    names.sort();
    names.into_iter()
}

fn ports(name: &str) -> Result<Vec<PortFacts>> {
    let ports = Device::open(name)?.ports()?.into_iter().map(|port| PortFacts {
        number: port.number(),
        state: port.state(),
        link_layer: port.link_layer(),
        has_gids: !port.gids().is_empty(),
    });
    Ok(ports.collect())
}

fn driver(adapter: String) -> Option<DriverFacts> {
    let device = Device::open(&adapter).ok()?;
    Some(DriverFacts {
        adapter,
        vendor_id: device.vendor_id(),
        connections: device.check_connections(),
    })
}

/// libibverbs has no call for its version. Release 44.0 installs it as `libibverbs.so.1.14.44.0`.
fn rdma_core_release(mapped_files: &str) -> Option<u32> {
    mapped_files.split_once("/libibverbs.so.1.")?.1.split('.').nth(1)?.parse().ok()
}

fn setting(name: &str) -> Option<u64> {
    fs::read_to_string(format!("/proc/sys/net/core/{name}")).ok()?.trim().parse().ok()
}

async fn message_over_loopback(shared_memory: SharedMemory) -> Result<DataPath> {
    let device = DeviceChoice::Device(Device::open(Device::SOFT)?);
    let options = ConnectionOptions::new().device(device).shared_memory(shared_memory);
    let listener = Listener::bind_with("127.0.0.1:0", &options).await?;
    let client = Connection::connect_with(listener.local_addr(), &options).await?;
    let _server = listener.accept().await?;
    client.send_slice(b"doctor").await?;
    client.close().await.map(|()| client.data_path())
}

#[test]
fn the_release_is_read_from_the_librarys_name() {
    let maps = "7f00-7f08 r--p 0 08:01 9 /usr/lib/libibverbs.so.1.14.44.0\n7f09-7f0a r--p";
    assert_eq!(rdma_core_release(maps), Some(44));
    assert_eq!(rdma_core_release("7f00-7f08 r--p 0 08:01 9 /opt/libibverbs.so.1\n"), None);
}
