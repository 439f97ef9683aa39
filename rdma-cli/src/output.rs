//! Standard output, for people or as JSON.

use std::fmt::{self, Display};
use std::fs::File;
use std::io::{self, IsTerminal, Write};
use std::os::fd::AsFd;

use serde::Serialize;

use crate::Outcome;
use crate::failure::{Result, Usage};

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
        if self.json { line(to_ascii(&serde_json::to_string(report)?)) } else { line(report) }
    }
}

/// Escapes all but ASCII, because JSON allows unescaped characters that a terminal obeys, such as
/// U+009B.
fn to_ascii(json: &str) -> String {
    let escape = |unit: u16| match u8::try_from(unit) {
        Ok(byte @ ..0x7f) => char::from(byte).to_string(),
        _ => format!("\\u{unit:04x}"),
    };
    json.encode_utf16().map(escape).collect()
}

/// Escapes somebody else's text, so that it cannot send control sequences to the terminal.
pub fn escape(text: &str) -> String {
    let escape =
        |c: char| if matches!(c, '"' | '\'') { c.into() } else { c.escape_debug().to_string() };
    text.chars().map(escape).collect()
}

/// Opens standard output for binary data, which `flag` asked for with `-`.
pub fn binary(flag: &str, format: Format) -> Result<File> {
    let problem = if format.json {
        "--json needs standard output too"
    } else if io::stdout().is_terminal() {
        "it is a terminal"
    } else {
        return Ok(io::stdout().as_fd().try_clone_to_owned()?.into());
    };
    let message = format!("`{flag} -` writes to standard output, but {problem}; name a file");
    Err(Usage(message).into())
}

/// Prints a line on standard error, where it does not mix with a command's results.
pub fn print_status(text: impl Display) {
    let _ = writeln!(io::stderr(), "rdmactl: {text}");
}

/// Like `println!`, but returns [`Closed`] instead of panicking if the reader has gone.
pub fn line(text: impl Display) -> Outcome {
    match writeln!(io::stdout(), "{text}") {
        Err(error) if error.kind() == io::ErrorKind::BrokenPipe => Err(Closed.into()),
        result => Ok(result?),
    }
}

/// The error that standard output has been closed, as by `head`. It ends a command quietly.
#[derive(Debug)]
pub struct Closed;

impl Display for Closed {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("standard output is closed")
    }
}

impl std::error::Error for Closed {}
