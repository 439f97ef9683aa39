//! `rdmactl sa watch`

use std::fmt;

use rdma_mad::attributes::{InformInfo, Notice};
use rdma_mad::{Client, ErrorKind};
use serde::Serialize;

use crate::management::{Interrupted, Management};
use crate::{Outcome, output};

#[derive(clap::Args)]
pub struct Arguments {
    /// Stop after this many notices
    #[arg(short, long)]
    count: Option<u64>,
    #[command(flatten)]
    management: Management,
}

pub async fn run(arguments: &Arguments) -> Outcome {
    match arguments.management.with_client(async |client| watch(client, arguments).await).await {
        Err(error) if error.is::<Interrupted>() => Ok(()),
        outcome => outcome,
    }
}

async fn watch(client: &Client, arguments: &Arguments) -> Outcome {
    let mut notices = client.subscribe(InformInfo::all()).await?;
    output::print_status("watching for notices");
    let (format, mut remaining) =
        (arguments.management.format, arguments.count.unwrap_or(u64::MAX));
    while remaining > 0 {
        match notices.recv().await.ok_or("the subscription has ended")? {
            Ok(notice) => {
                remaining -= 1;
                // Print on another thread, so that a full pipe does not stop the client from
                // acknowledging reports.
                tokio::task::spawn_blocking(move || format.print(&Report::new(&notice))).await??;
            }
            Err(error) if error.kind() == ErrorKind::Lagged => output::print_status(error),
            Err(error) => return Err(error.into()),
        }
    }
    Ok(())
}

#[derive(Serialize)]
struct Report {
    trap: u16,
    event: String,
    subject_gid: Option<String>,
    subject_lid: Option<u16>,
    issuer_lid: u16,
}

impl Report {
    fn new(notice: &Notice) -> Self {
        Self {
            trap: notice.trap().code(),
            event: notice.trap().to_string(),
            subject_gid: notice.subject_gid().map(|gid| gid.to_string()),
            subject_lid: notice.subject_lid().map(|lid| lid.get()),
            issuer_lid: notice.issuer_lid().get(),
        }
    }
}

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "trap {} ({})", self.trap, self.event)?;
        self.subject_gid.iter().try_for_each(|gid| write!(f, " about GID {gid}"))?;
        self.subject_lid.iter().try_for_each(|lid| write!(f, " about LID {lid}"))?;
        write!(f, ", from LID {}", self.issuer_lid)
    }
}
