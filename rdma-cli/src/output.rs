//! Standard output, for people or as JSON.

use std::fmt::{self, Display};
use std::io::{self, Write};

use serde::Serialize;

use crate::Outcome;

/// The flag that every command has.
#[derive(Clone, Copy, clap::Args)]
pub struct Format {
    /// Print JSON
    #[arg(long)]
    pub json: bool,
}

impl Format {
    /// Prints `report` and a newline.
    pub fn print(self, report: &(impl Display + Serialize)) -> Outcome {
        if self.json { line(serde_json::to_string(report)?) } else { line(report) }
    }
}

/// `println!`, without its panic when the reader has gone.
pub fn line(text: impl Display) -> Outcome {
    match writeln!(io::stdout(), "{text}") {
        Err(error) if error.kind() == io::ErrorKind::BrokenPipe => Err(Closed.into()),
        result => Ok(result?),
    }
}

/// Nobody reads the output any more, which ends a command quietly.
#[derive(Debug)]
pub struct Closed;

impl Display for Closed {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("standard output is closed")
    }
}

impl std::error::Error for Closed {}
