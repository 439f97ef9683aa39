//! A port's statistics.

use std::fmt;

use rdma_async::vnic::VirtualPort;
use serde::{Serialize, Serializer};

#[derive(Serialize)]
pub struct Report<'a> {
    interface: &'a str,
    lid: u32,
    switch: u16,
    mtu: usize,
    #[serde(flatten, serialize_with = "as_map")]
    counters: Vec<(String, u64)>,
}

impl<'a> Report<'a> {
    pub fn new(interface: &'a str, port: &VirtualPort) -> Self {
        let (config, counters) = (port.config(), port.statistics().counters());
        Self {
            interface,
            lid: config.lid().get(),
            switch: config.switch_id(),
            mtu: port.mtu(),
            counters,
        }
    }
}

fn as_map<S: Serializer>(counters: &[(String, u64)], serializer: S) -> Result<S::Ok, S::Error> {
    serializer.collect_map(counters.iter().map(|(name, count)| (name, count)))
}

impl fmt::Display for Report<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { interface, lid, switch, mtu, counters } = self;
        write!(f, "{interface}: LID {lid}, switch {switch}, MTU {mtu}")?;
        let (tx, rx): (Vec<_>, Vec<_>) =
            counters.iter().partition(|(name, _)| name.starts_with("tx"));
        for row in 0..tx.len().max(rx.len()) {
            let [tx, rx] = [&tx, &rx].map(|column| {
                column
                    .get(row)
                    .map(|(name, count)| format!("{name:18}{count:>14}"))
                    .unwrap_or_default()
            });
            write!(f, "\n  {tx:32}    {rx}")?;
        }
        Ok(())
    }
}
