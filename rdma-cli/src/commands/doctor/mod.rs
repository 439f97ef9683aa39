//! `rdmactl doctor`

mod facts;
mod findings;

use std::fmt;

use serde::Serialize;

use self::findings::{Finding, Status};
use crate::Outcome;
use crate::output::Format;

#[derive(clap::Args)]
pub struct Arguments {
    #[command(flatten)]
    format: Format,
}

pub async fn run(arguments: &Arguments) -> Outcome {
    let report = Report(findings::of(&facts::gather().await));
    arguments.format.print(&report)?;
    let failed = report.0.iter().filter(|finding| finding.status == Status::Failed);
    match failed.map(|finding| finding.check).collect::<Vec<_>>() {
        checks if checks.is_empty() => Ok(()),
        checks => Err(format!("these checks failed: {}", checks.join(", ")).into()),
    }
}

#[derive(Serialize)]
struct Report(Vec<Finding>);

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        for (index, Finding { check, status, detail, remedy }) in self.0.iter().enumerate() {
            let gap = if index == 0 { "" } else { "\n" };
            let status = match status {
                Status::Ok => "ok",
                Status::Warning => "warning",
                Status::Failed => "FAILED",
            };
            // The text includes names of devices and files, which could hold control characters.
            let plain = |text: &str| text.replace(char::is_control, "\u{fffd}");
            write!(f, "{gap}{status:8}{check:13}{}", plain(detail))?;
            if let Some(remedy) = remedy {
                write!(f, "\n{:21}remedy: {}", "", plain(remedy))?;
            }
        }
        Ok(())
    }
}
