//! What the InfiniBand management commands share: their flags, and opening and closing their
//! client.

use std::error::Error;
use std::fmt;
use std::time::Duration;

use rdma_mad::{Client, ClientOptions, Lid};
use tokio::signal::unix::{SignalKind, signal};

use crate::failure::Result;
use crate::output::Format;
use crate::values::time::{self, Bare};

/// How long to wait at exit for a subnet manager that does not answer.
const CLOSE_TIMEOUT: Duration = Duration::from_secs(2);

#[derive(clap::Args)]
pub struct Management {
    #[command(flatten)]
    pub format: Format,
    /// The local device [default: $RDMA_DEVICE, or the first with an active InfiniBand port]
    #[arg(short, long, value_name = "NAME")]
    device: Option<String>,
    /// The local port [default: the first active InfiniBand port]
    #[arg(long, value_name = "NUMBER")]
    port: Option<u8>,
    /// Use the ibsim simulator that has this IBSIM_SOCKNAME, and no device
    #[arg(long, value_name = "SOCKET-NAME", conflicts_with_all = ["device", "port"])]
    sim: Option<String>,
    /// The simulated node to attach to [default: the first]
    #[arg(long, value_name = "NAME", requires = "sim")]
    sim_node: Option<String>,
    /// The subnet manager's LID [default: the one that the local port knows]
    #[arg(long, value_name = "LID")]
    sm_lid: Option<Lid>,
    /// How long the first attempt waits, and each retry waits longer; a bare number is milliseconds
    #[arg(long, value_name = "TIME", default_value = "1s")]
    #[arg(value_parser = |text: &str| time::parse(text, Bare::Milliseconds, 0.001..=600.0))]
    timeout: Duration,
    /// How often to try again
    #[arg(long, value_name = "COUNT", default_value_t = 2)]
    retries: u32,
}

impl Management {
    /// Runs `work` with a client, and closes the client even after an error or a signal. Otherwise
    /// a simulator would keep its slot, and a subnet manager its subscriptions.
    pub async fn with_client<T>(&self, work: impl AsyncFnOnce(&Client) -> Result<T>) -> Result<T> {
        let [interrupt, terminate, hang_up] =
            [SignalKind::interrupt(), SignalKind::terminate(), SignalKind::hangup()].map(signal);
        let (mut interrupt, mut terminate, mut hang_up) = (interrupt?, terminate?, hang_up?);
        let client = Client::open_with(&self.options()).await?;
        let outcome = tokio::select! {
            outcome = work(&client) => outcome,
            _ = interrupt.recv() => Err(Interrupted.into()),
            _ = terminate.recv() => Err(Interrupted.into()),
            _ = hang_up.recv() => Err(Interrupted.into()),
        };
        _ = tokio::time::timeout(CLOSE_TIMEOUT, client.close()).await;
        outcome
    }

    fn options(&self) -> ClientOptions {
        let options = ClientOptions::new().timeout(self.timeout).retries(self.retries);
        let options = self.device.iter().fold(options, ClientOptions::device);
        let options = self.port.into_iter().fold(options, ClientOptions::port);
        let options = self.sim.iter().fold(options, ClientOptions::simulator);
        let options = self.sim_node.iter().fold(options, ClientOptions::simulated_node);
        self.sm_lid.into_iter().fold(options, ClientOptions::subnet_manager)
    }
}

/// A signal asked the command to stop.
#[derive(Debug)]
pub struct Interrupted;

impl fmt::Display for Interrupted {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("interrupted")
    }
}

impl Error for Interrupted {}
