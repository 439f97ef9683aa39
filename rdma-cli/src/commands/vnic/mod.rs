//! `rdmactl vnic`

mod file;
mod plan;
mod report;
mod source;
mod values;

use std::convert::Infallible;
use std::net::SocketAddr;
use std::path::{Path, PathBuf};

use rdma_async::vnic::{CarrierOptions, DatagramCarrier, PortConfig, Tap, Vnic};
use rdma_async::{
    Capabilities, DatagramOptions, DatagramPair, Device, ErrorKind, Port, ProtectionDomain,
    QueuePairOptions, Result,
};
use rdma_mad::vnic::{self, EthernetAgent};
use tokio::signal::unix::{SignalKind, signal};
use tokio::task::JoinSet;

use self::plan::{DEFAULT_SWITCH, Located, Plan};
use self::report::Report;
use self::source::Source;
use self::values::{EthernetMtu, Host, Manager, PeerAddress, PortLid, SwitchId};
use crate::Outcome;
use crate::failure::Usage;
use crate::output::{Format, print_status};

#[derive(clap::Args)]
pub struct Arguments {
    /// The TAP interface to make
    #[arg(long, value_name = "NAME", required_unless_present = "config")]
    tap: Option<String>,
    /// This host's address on the carrying network; the UDP port is 4791 by default
    #[arg(long, value_name = "ADDR[:PORT]", required_unless_present = "config")]
    listen: Option<Host>,
    /// This port's LID, in decimal or in hex after 0x
    #[arg(long, required_unless_present = "config")]
    lid: Option<PortLid>,
    /// Another port's LID and address; repeat for each
    #[arg(long, value_name = "LID=ADDR[:PORT]", num_args = 1.., value_parser = peer)]
    peer: Vec<(PortLid, PeerAddress)>,
    /// The virtual switch, 0 to 4095 [default: 1]
    #[arg(long, value_name = "ID")]
    switch: Option<SwitchId>,
    /// A ceiling for the interface's MTU [default: all that the path MTU allows]
    #[arg(long)]
    mtu: Option<EthernetMtu>,
    /// The device that carries the packets [default: RDMA_DEVICE, or else the embedded one]
    #[arg(short, long, value_name = "NAME")]
    device: Option<String>,
    /// Obey Get and Set from an Ethernet Manager at this address
    #[arg(long, value_name = "GID-OR-IP")]
    manager: Option<Manager>,
    /// The full configuration, in place of the flags above; SIGHUP reads its peers again
    #[arg(long, value_name = "FILE.toml")]
    #[arg(conflicts_with_all = ["tap", "listen", "lid", "peer", "switch", "mtu", "device", "manager"])]
    config: Option<PathBuf>,
    #[command(flatten)]
    format: Format,
}

fn peer(text: &str) -> Result<(PortLid, PeerAddress), String> {
    let (lid, address) = text.split_once('=').ok_or("write LID=IP, like 2=192.0.2.2")?;
    Ok((lid.parse()?, address.parse()?))
}

impl Arguments {
    fn plan(&self) -> Result<Plan, String> {
        let (Some(tap), Some(listen), Some(lid)) = (&self.tap, self.listen, self.lid) else {
            return file::plan(&Source::read(self.config.as_deref().unwrap_or(Path::new("")))?);
        };
        let mut plan = Plan::new(Located { value: listen, place: "--listen".into() });
        plan.device = self.device.clone().map(|value| Located { value, place: "--device".into() });
        plan.manager = self.manager.map(|manager| manager.0);
        for (lid, address) in &self.peer {
            plan.add_peer(lid.0, *address).map_err(|problem| format!("--peer: {problem}"))?;
        }
        let config = PortConfig::new(lid.0, self.switch.map_or(DEFAULT_SWITCH, |id| id.0 as u16));
        let mtu = self.mtu.map_or(config.mtu(), |mtu| mtu.0 as u16);
        plan.ports
            .push((Located { value: tap.clone(), place: "--tap".into() }, config.with_mtu(mtu)));
        Ok(plan)
    }
}

pub async fn run(arguments: &Arguments) -> Outcome {
    let plan = match arguments.plan() {
        Err(problem) if arguments.config.is_none() => return Err(Usage(problem).into()),
        plan => plan?,
    };
    // Install the signal handlers before creating any interface. A script that waits for the
    // interface may send a signal as soon as it appears.
    let (mut interrupt, mut terminate) =
        (signal(SignalKind::interrupt())?, signal(SignalKind::terminate())?);
    let mut show = signal(SignalKind::user_defined1())?;
    let mut reload = arguments.config.as_ref().map(|_| signal(SignalKind::hangup())).transpose()?;

    let mut tasks = JoinSet::new();
    let (vnic, names) = start(&plan, &mut tasks).await?;
    let print = || {
        let mut ports = names.iter().zip(vnic.ports());
        ports.try_for_each(|(name, port)| arguments.format.print(&Report::new(name, port)))
    };
    let outcome: Outcome = loop {
        tokio::select! {
            _ = interrupt.recv() => break Ok(()),
            _ = terminate.recv() => break Ok(()),
            _ = show.recv() => print()?,
            Some(()) = async { reload.as_mut()?.recv().await } => match reload_peers(arguments, &vnic).await {
                Ok(()) => print_status("the peers have been read again"),
                Err(error) => print_status(format_args!("the peers stay as they were: {error}")),
            },
            Some(ended) = tasks.join_next() => {
                let Err(error) = ended?;
                break Err(error.into());
            }
        }
    };
    tasks.shutdown().await;
    outcome.and(print())
}

/// Opens the carrier, the agent and the interfaces. Returns the VNIC and the interfaces' names.
async fn start(
    plan: &Plan,
    tasks: &mut JoinSet<Result<Infallible>>,
) -> Result<(Vnic, Vec<String>), String> {
    let device = match &plan.device {
        Some(name) => Device::open(&name.value).map_err(|error| name.error_at(error))?,
        None => default_device().map_err(|error| error.to_string())?,
    };
    let listen = plan.listen.value;
    if let Some(zone) = plan.zone {
        check_zone(&device, listen, zone).map_err(|error| plan.listen.error_at(error))?;
    }
    let options = CarrierOptions::new().gid(listen.ip().into()).udp_port(listen.port());
    let options = plan.path_mtu.into_iter().fold(options, CarrierOptions::mtu);
    let carrier = DatagramCarrier::open(&device, &options, &plan.peers).await;
    let configs = plan.ports.iter().map(|(_, config)| config.clone());
    let vnic = carrier.and_then(|carrier| Vnic::new(carrier, configs));
    let vnic = vnic.map_err(|error| match error.kind() {
        ErrorKind::AddressInUse | ErrorKind::AddressUnavailable => plan.listen.error_at(error),
        _ => error.to_string(),
    })?;
    print_status(format_args!("the carrier is at {}", vnic.carrier().address()));

    if let Some(manager) = plan.manager {
        let pair = agent_pair(&device, listen).map_err(|error| plan.listen.error_at(error))?;
        print_status(format_args!("the agent is at {}", pair.address()));
        let agent = EthernetAgent::new(vnic.switchboard());
        tasks.spawn(async move { agent.serve(&pair, manager).await });
    }

    let mut names = Vec::new();
    for ((name, config), port) in plan.ports.iter().zip(vnic.ports()) {
        let tap =
            Tap::open(&name.value, port.clone()).await.map_err(|error| name.error_at(error))?;
        let (lid, switch, mac, mtu) = (config.lid(), config.switch_id(), config.mac(), port.mtu());
        let caveat = if mtu < 1280 { " (too small for IPv6)" } else { "" };
        print_status(format_args!(
            "{} is up: LID {lid}, switch {switch}, {mac}, MTU {mtu}{caveat}",
            tap.name()
        ));
        names.push(tap.name().to_owned());
        tasks.spawn(tap.run());
    }
    Ok((vnic, names))
}

/// Checks that the carrier will use the interface that was named. It takes the first that has its
/// address.
fn check_zone(device: &Device, listen: SocketAddr, zone: u32) -> Outcome {
    let (ip, ports) = (listen.ip(), device.ports()?);
    match ports.iter().flat_map(Port::gids).find(|entry| entry.gid().to_ip() == ip) {
        Some(entry) if entry.interface_index() != Some(zone) => Err(format!(
            "{ip} belongs to another interface than the one that was named; see `rdmactl devices`"
        )
        .into()),
        _ => Ok(()),
    }
}

/// Opens the queue pair for the Ethernet Manager's requests. If the device lets us choose its
/// number, that is the number of the management class, so a manager needs only the IP address.
fn agent_pair(device: &Device, listen: SocketAddr) -> Result<DatagramPair> {
    let source = QueuePairOptions::new().gid(listen.ip().into());
    let mut options = DatagramOptions::new().queue_pair(source).udp_port(listen.port());
    if device.capabilities().contains(Capabilities::CHOSEN_NUMBERS) {
        options = options.number(vnic::CLASS.id().into());
    }
    DatagramPair::new(&ProtectionDomain::new(device)?, &options)
}

/// Prefers the embedded provider even where there is an adapter, because peers can find only an
/// embedded carrier by its IP address alone.
fn default_device() -> Result<Device> {
    match std::env::var_os("RDMA_DEVICE") {
        Some(name) if !name.is_empty() => Device::preferred(),
        _ => Device::open(Device::SOFT),
    }
}

async fn reload_peers(arguments: &Arguments, vnic: &Vnic) -> Outcome {
    // Looking up the peers' names blocks, and frames must keep flowing meanwhile.
    let path = arguments.config.clone().unwrap_or_default();
    let plan = tokio::task::spawn_blocking(move || file::plan(&Source::read(&path)?)).await??;
    Ok(vnic.carrier().set_peers(&plan.peers).await?)
}
