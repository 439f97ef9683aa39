//! What the facts mean, and the remedy for each.

use rdma_async::{DataPath, ErrorKind, LinkLayer, PortState};
use rustix::io::Errno;
use serde::Serialize;

use super::facts::{DriverFacts, Facts, PortFacts};

/// With less locked memory than this, little more than one connection fits.
const LOCKED_MEMORY_NEEDED: u64 = 1 << 20;
/// The socket buffer size that the embedded provider asks for.
const SOCKET_BUFFER_WANTED: u64 = 4 << 20;
/// The vendor ids of the irdma and mana drivers.
const INTEL: u32 = 0x8086;
const MICROSOFT: u32 = 0x1414;
/// The first rdma-core whose irdma provider tells SEND from WRITE with immediate data on RoCE.
const SOUND_IRDMA_RELEASE: u32 = 52;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Status {
    Ok,
    /// It limits RDMA here, or would if there were an adapter.
    Warning,
    /// It keeps an adapter, or the embedded provider, from working.
    Failed,
}

#[derive(Debug, Serialize)]
pub struct Finding {
    pub check: &'static str,
    pub status: Status,
    pub detail: String,
    pub remedy: Option<String>,
}

type Verdict = (Status, String, Option<String>);

fn fine(detail: impl Into<String>) -> Verdict {
    (Status::Ok, detail.into(), None)
}

fn problem(status: Status, detail: impl ToString, remedy: impl Into<String>) -> Verdict {
    (status, detail.to_string(), Some(remedy.into()))
}

pub fn of(facts: &Facts) -> Vec<Finding> {
    // On a machine with no adapter, the lack of something that only adapters need is just a
    // warning.
    let blocking = if facts.adapters.is_empty() { Status::Warning } else { Status::Failed };
    let mut verdicts = vec![("library", library(facts, blocking))];
    verdicts.push(("kernel", kernel(facts, blocking)));
    verdicts.extend(facts.files.iter().map(|file| ("permissions", permission(file, blocking))));
    verdicts.extend(adapters(facts));
    verdicts.extend(connections(facts).map(|verdict| ("connections", verdict)));
    let quirks = facts.drivers.iter().flat_map(|driver| quirks(driver, facts.rdma_core));
    verdicts.extend(quirks.map(|verdict| ("driver", verdict)));
    verdicts.push(("memlock", locked_memory(facts.locked_memory, blocking)));
    verdicts.push(("udp-buffers", socket_buffers(facts.socket_buffers)));
    verdicts.push(("embedded", embedded(facts)));
    verdicts.push(("local-peers", local_peers(facts)));
    let finding = |(check, (status, detail, remedy))| Finding { check, status, detail, remedy };
    verdicts.into_iter().map(finding).collect()
}

fn library(facts: &Facts, blocking: Status) -> Verdict {
    let remedy = "install libibverbs1, ibverbs-providers and librdmacm1 (Debian), or libibverbs \
                  and librdmacm (Fedora); the embedded provider needs none of them";
    match &facts.libraries {
        Ok(()) => fine("libibverbs and librdmacm load"),
        Err(error) => problem(blocking, error, remedy),
    }
}

fn kernel(facts: &Facts, blocking: Status) -> Verdict {
    let missing = &facts.missing_modules;
    if missing.is_empty() {
        return fine("ib_core, ib_uverbs and rdma_ucm are loaded");
    }
    let remedy = format!("modprobe -a {}", missing.join(" "));
    problem(blocking, format!("not loaded: {}", missing.join(", ")), remedy)
}

fn permission((path, error): &(String, Option<Errno>), blocking: Status) -> Verdict {
    match *error {
        None => fine(format!("{path} can be read and written")),
        Some(Errno::NOENT) => problem(
            blocking,
            format!("{path} is missing"),
            "start udev, or give the container the device (--device /dev/infiniband)",
        ),
        Some(error) => problem(
            blocking,
            format!("{path}: {error}"),
            format!("install rdma-core, whose udev rules open it to all, or chmod 666 {path}"),
        ),
    }
}

fn adapters(facts: &Facts) -> Vec<(&'static str, Verdict)> {
    if facts.adapters.is_empty() {
        let remedy = "load the adapter's driver, or add Soft-RoCE with `rdma link add rxe0 type \
                      rxe netdev INTERFACE`; until then the embedded provider is used";
        return vec![("adapter", problem(Status::Warning, "the kernel has none", remedy))];
    }
    let mut ports = facts.adapters.iter().flat_map(|(_, ports)| ports.iter().flatten());
    // A port that is down is not a failure as long as another works, since spare ports are often
    // uncabled.
    let any_works = ports.any(|port| port_problem(port).is_none());
    let idle = if any_works { Status::Warning } else { Status::Failed };
    let mut verdicts = Vec::new();
    for (name, ports) in &facts.adapters {
        match ports {
            Ok(ports) => verdicts.extend(ports.iter().map(|port| {
                let PortFacts { number, state, link_layer, has_gids } = port;
                let gids = if *has_gids { "" } else { ", no GIDs" };
                let detail = format!("{name} port {number}: {state}, {link_layer}{gids}");
                match port_problem(port) {
                    Some(remedy) => ("port", problem(idle, detail, remedy)),
                    None => ("port", fine(detail)),
                }
            })),
            Err(error) => {
                let detail = match error.kind() {
                    ErrorKind::NoDevice => format!("libibverbs does not offer {name}"),
                    _ => error.to_string(),
                };
                let remedy = "mend what failed above; otherwise install the adapter's provider \
                              (ibverbs-providers on Debian)";
                verdicts.push(("adapter", problem(Status::Failed, detail, remedy)));
            }
        }
    }
    verdicts
}

/// A port that is down and a library that is missing have findings of their own.
fn connections(facts: &Facts) -> impl Iterator<Item = Verdict> {
    let any_works = facts.drivers.iter().any(|driver| driver.connections.is_ok());
    let status = if any_works { Status::Warning } else { Status::Failed };
    facts.drivers.iter().filter_map(move |driver| match &driver.connections {
        Ok(()) => Some(fine(format!("{} can listen and connect", driver.adapter))),
        Err(error) if error.kind() == ErrorKind::Unsupported => Some(problem(
            status,
            error,
            "mend that, or do without it: the automatic choice takes the next adapter, or else the \
             embedded provider",
        )),
        Err(_) => None,
    })
}

fn quirks(driver: &DriverFacts, rdma_core: Option<u32>) -> Vec<Verdict> {
    let (name, mut verdicts) = (&driver.adapter, Vec::new());
    if driver.vendor_id == Some(INTEL)
        && rdma_core.is_none_or(|release| release < SOUND_IRDMA_RELEASE)
    {
        let found =
            rdma_core.map_or("of an unknown release".to_owned(), |release| release.to_string());
        let detail = format!(
            "{name}: before rdma-core {SOUND_IRDMA_RELEASE}, irdma confuses SEND and WRITE with \
             immediate data, which breaks byte streams and write counters; this one is {found}"
        );
        let remedy = format!("install rdma-core {SOUND_IRDMA_RELEASE} or later");
        verdicts.push(problem(Status::Warning, detail, remedy));
    }
    if matches!(driver.vendor_id, Some(INTEL | MICROSOFT)) {
        verdicts.push(problem(
            Status::Warning,
            format!("{name}: the driver has a timeout of its own, and ignores `peer_timeout`"),
            "where the time to notice a lost peer matters, put a timeout around the operation",
        ));
    }
    verdicts
}

fn port_problem(port: &PortFacts) -> Option<&'static str> {
    Some(match (port.state, port.link_layer) {
        (PortState::ACTIVE, _) if port.has_gids => return None,
        (PortState::ACTIVE, _) => "give its network interface an IP address",
        (_, LinkLayer::Ethernet) => "check the cable, and `ip link set INTERFACE up`",
        (PortState::INIT | PortState::ARMED, _) => "start a subnet manager, such as opensm",
        _ => "check the cable and the switch's port",
    })
}

fn locked_memory(limit: Option<u64>, blocking: Status) -> Verdict {
    let Some(bytes) = limit else { return fine("locked memory is not limited") };
    problem(
        if bytes < LOCKED_MEMORY_NEEDED { blocking } else { Status::Warning },
        format!("a process can register only {} KiB with an adapter", bytes >> 10),
        "raise `ulimit -l`: memlock in /etc/security/limits.conf, LimitMEMLOCK=infinity for a \
         systemd service, or --ulimit memlock=-1 for a container",
    )
}

fn socket_buffers(limits: Option<(u64, u64)>) -> Verdict {
    let wanted = SOCKET_BUFFER_WANTED;
    let remedy =
        format!("on the host, sysctl -w net.core.rmem_max={wanted} net.core.wmem_max={wanted}");
    let Some((receive, send)) = limits else {
        return problem(Status::Warning, "the limits cannot be read from here", remedy);
    };
    let detail = format!("up to {} KiB to receive and {} KiB to send", receive >> 10, send >> 10);
    if receive.min(send) >= wanted {
        return fine(detail);
    }
    problem(Status::Warning, format!("{detail}, which slows the embedded provider"), remedy)
}

fn embedded(facts: &Facts) -> Verdict {
    match &facts.embedded {
        Ok(()) => fine("a message crossed a connection on loopback"),
        Err(error) => {
            let remedy = match error.kind() {
                ErrorKind::AddressUnavailable | ErrorKind::Unreachable => "`ip link set lo up`",
                ErrorKind::TimedOut => "let UDP pass on loopback",
                _ => "if this is a sandbox, allow the call that failed",
            };
            problem(Status::Failed, error, remedy)
        }
    }
}

fn local_peers(facts: &Facts) -> Verdict {
    let remedy = "unset RDMA_SHARED_MEMORY; if it is not set, RUST_LOG=debug shows the obstacle";
    match &facts.local_path {
        Ok(DataPath::SharedMemory) => fine("processes of this user connect through shared memory"),
        Ok(_) => problem(Status::Warning, "they use UDP, and not shared memory", remedy),
        Err(error) => {
            problem(Status::Warning, error, "see `embedded`, or set RDMA_SHARED_MEMORY=0")
        }
    }
}

#[cfg(test)]
mod tests {
    use rdma_async::Error;

    use super::*;

    fn port(number: u8, state: PortState) -> PortFacts {
        PortFacts { number, state, link_layer: LinkLayer::InfiniBand, has_gids: true }
    }

    fn driver(vendor_id: u32, connections: rdma_async::Result<()>) -> DriverFacts {
        DriverFacts { adapter: "adapter0".into(), vendor_id: Some(vendor_id), connections }
    }

    /// What is not fine once `change` has been made to a healthy machine.
    fn complaints(change: impl FnOnce(&mut Facts)) -> Vec<String> {
        let mut facts = Facts {
            libraries: Ok(()),
            missing_modules: Vec::new(),
            adapters: vec![("mlx5_0".into(), Ok(vec![port(1, PortState::ACTIVE)]))],
            drivers: vec![driver(0x02c9, Ok(()))],
            rdma_core: Some(44),
            files: vec![("/dev/infiniband/uverbs0".into(), None)],
            locked_memory: None,
            socket_buffers: Some((4 << 20, 4 << 20)),
            embedded: Ok(()),
            local_path: Ok(DataPath::SharedMemory),
        };
        change(&mut facts);
        let line = |f: Finding| Some(format!("{:?} {}: {}", f.status, f.check, f.remedy?));
        of(&facts).into_iter().filter_map(line).collect()
    }

    #[track_caller]
    fn assert_only(change: impl FnOnce(&mut Facts), start: &str, remedy: &str) {
        let lines = complaints(change);
        assert!(
            matches!(&lines[..], [line] if line.starts_with(start) && line.contains(remedy)),
            "{lines:?}"
        );
    }

    #[test]
    fn each_fault_gets_its_own_remedy() {
        assert_eq!(complaints(|_| ()), [""; 0]);
        let absent = Err(Error::new(ErrorKind::NoDevice, "absent"));
        assert_only(|f| f.libraries = absent, "Failed library", "libibverbs1");
        assert_only(|f| f.missing_modules = vec!["rdma_ucm"], "Failed kernel", "-a rdma_ucm");
        assert_only(|f| f.files[0].1 = Some(Errno::ACCESS), "Failed permissions", "chmod");
        assert_only(|f| f.files[0].1 = Some(Errno::NOENT), "Failed permissions", "--device");
        let unmanaged = Ok(vec![port(1, PortState::INIT)]);
        assert_only(|f| f.adapters[0].1 = unmanaged, "Failed port", "opensm");
        assert_only(|f| f.locked_memory = Some(64 << 10), "Failed memlock", "ulimit -l");
        assert_only(|f| f.socket_buffers = Some((212_992, 4 << 20)), "Warning udp", "rmem_max");
        assert_only(|f| f.local_path = Ok(DataPath::Udp), "Warning local", "RDMA_SHARED_MEMORY");
    }

    #[test]
    fn an_adapter_that_cannot_connect_fails_only_if_no_other_can() {
        let iwarp = || driver(0, Err(Error::new(ErrorKind::Unsupported, "iWARP")));
        assert_only(|f| f.drivers = vec![iwarp()], "Failed connections", "automatic choice");
        assert_only(|f| f.drivers.push(iwarp()), "Warning connections", "automatic choice");
    }

    #[test]
    fn drivers_with_known_faults_are_named() {
        assert_only(|f| f.drivers[0].vendor_id = Some(MICROSOFT), "Warning driver", "timeout");
        for (release, is_faulty) in [(Some(51), true), (None, true), (Some(52), false)] {
            let lines =
                complaints(|f| (f.drivers[0].vendor_id, f.rdma_core) = (Some(INTEL), release));
            assert_eq!(lines.iter().any(|line| line.contains("rdma-core 52")), is_faulty);
        }
    }

    #[test]
    fn what_stops_nothing_is_only_a_warning() {
        let spare = Ok(vec![port(1, PortState::DOWN), port(2, PortState::ACTIVE)]);
        assert_only(|f| f.adapters[0].1 = spare, "Warning port", "cable");
        let laptop = complaints(|f| {
            (f.adapters, f.missing_modules) = (Vec::new(), vec!["ib_core"]);
            f.locked_memory = Some(64 << 10);
        });
        assert_eq!(laptop.iter().filter(|line| line.starts_with("Warning")).count(), 3);
        assert_eq!(laptop.len(), 3);
    }
}
