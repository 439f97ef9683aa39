//! What `rdmactl ping` prints.

use std::fmt;
use std::net::SocketAddr;
use std::time::Duration;

use rdma_async::Connection;
use serde::Serialize;

#[derive(Default)]
pub struct Statistics {
    count: u64,
    min: Option<Duration>,
    total: Duration,
    max: Duration,
}

impl Statistics {
    pub fn add(&mut self, time: Duration) {
        self.count += 1;
        self.min = Some(self.min.map_or(time, |min| min.min(time)));
        self.total += time;
        self.max = self.max.max(time);
    }

    /// Returns `None` if no ping was answered.
    pub fn summary(&self, connection: &Connection) -> Option<Report> {
        Some(Report::Summary {
            count: self.count,
            server: connection.peer_addr(),
            device: connection.device().name().to_owned(),
            path: connection.data_path().to_string(),
            min_us: micros(self.min?),
            mean_us: micros(self.total.div_f64(self.count as f64)),
            max_us: micros(self.max),
        })
    }
}

fn micros(time: Duration) -> f64 {
    time.as_nanos() as f64 / 1e3
}

#[derive(Serialize)]
#[serde(untagged)]
pub enum Report {
    Ping {
        sequence: u64,
        size: u32,
        time_us: f64,
    },
    Summary {
        count: u64,
        server: SocketAddr,
        device: String,
        path: String,
        min_us: f64,
        mean_us: f64,
        max_us: f64,
    },
    Served {
        count: u64,
        client: SocketAddr,
    },
}

impl Report {
    pub fn ping(sequence: u64, size: u32, time: Duration) -> Self {
        Self::Ping { sequence, size, time_us: micros(time) }
    }
}

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Ping { sequence, size, time_us } => {
                write!(f, "ping {sequence}: {size} bytes came back in {time_us:.1} us")
            }
            Self::Summary { count, server, device, path, min_us, mean_us, max_us } => write!(
                f,
                "{server} answered {count} on {device}: min {min_us:.1} us, mean {mean_us:.1} us, \
                 max {max_us:.1} us, by {path}"
            ),
            Self::Served { count, client } => write!(f, "answered {count} from {client}"),
        }
    }
}
