//! How a command that fails ends: its message, and its exit status.

use std::process::ExitCode;
use std::{fmt, io};

use crate::output::{self, print_status};

pub type Error = Box<dyn std::error::Error + Send + Sync>;
pub type Result<T> = std::result::Result<T, Error>;

/// The status for wrong arguments, which clap uses too.
const USAGE: u8 = 2;

/// The library's options that its errors name, and the flags that set them or else plain words.
const FLAGS: [(&str, &str); 6] = [
    ("`connect_timeout`", "--connect-timeout"),
    ("`peer_timeout`", "--peer-timeout"),
    ("`local_address`", "--from"),
    ("`traffic_class`", "--traffic-class"),
    ("`rail_timeout`", "time limit"),
    ("`rejoin_timeout`", "time limit"),
];

/// Arguments that are wrong in a way that clap cannot see.
#[derive(Debug)]
pub struct Usage(pub String);

impl fmt::Display for Usage {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}

impl std::error::Error for Usage {}

/// Prints the error that ended a command, and returns the status to exit with.
pub fn report(error: &Error) -> ExitCode {
    if error.is::<output::Closed>() {
        return ExitCode::SUCCESS;
    }
    print_status(explain(error));
    if is_usage(error) { USAGE.into() } else { ExitCode::FAILURE }
}

/// Whether the arguments are at fault. A driver's EINVAL has too many other causes to count.
fn is_usage(error: &Error) -> bool {
    if let Some(error) = error.downcast_ref::<rdma_async::Error>() {
        error.kind() == rdma_async::ErrorKind::InvalidInput && error.os_error().is_none()
    } else if let Some(error) = error.downcast_ref::<rdma_mad::Error>() {
        error.kind() == rdma_mad::ErrorKind::InvalidInput
    } else {
        error.is::<Usage>()
    }
}

/// Standard error, for the libraries' log. Their warnings name options just as their errors do.
pub struct Log;

impl io::Write for Log {
    fn write(&mut self, line: &[u8]) -> io::Result<usize> {
        io::stderr().write_all(reword_warning(&String::from_utf8_lossy(line)).as_bytes())?;
        Ok(line.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

/// An error's text, with a remedy that somebody at a command line can follow.
pub fn explain(error: impl fmt::Display) -> String {
    let text = error.to_string();
    // Each command sizes its messages itself, so one that is too large came from another program.
    let clauses = text.split("; ").map(|clause| {
        let is_about_size = clause.starts_with("raise") && clause.contains("`max_message_size`");
        if is_about_size { "check that both ends run the same command" } else { clause }
    });
    with_flags(clauses.collect::<Vec<_>>().join("; "))
}

/// The advice after a stall is for whoever writes the program, so it is left out.
fn reword_warning(line: &str) -> String {
    match line.split_once("; ").filter(|(cause, _)| cause.contains("connection stalled")) {
        // The last word is the field that names the peer.
        Some((cause, rest)) => format!("{cause} {}", rest.rsplit(' ').next().unwrap_or(rest)),
        None => with_flags(line.to_owned()),
    }
}

fn with_flags(text: String) -> String {
    FLAGS.iter().fold(text, |text, (option, flag)| text.replace(option, flag))
}

#[test]
fn a_remedy_names_a_flag_and_not_an_option_of_the_library() {
    assert_eq!(explain("gone; raise `peer_timeout` if slow"), "gone; raise --peer-timeout if slow");
    assert_eq!(
        explain("too large; raise the peer's `max_message_size`, or send less"),
        "too large; check that both ends run the same command"
    );
    assert_eq!(
        explain("the `rejoin_timeout` of 10s has passed"),
        "the time limit of 10s has passed"
    );
    assert_eq!(
        reword_warning("connection stalled: it is silent; raise `receive_depth` peer=[::1]:7\n"),
        "connection stalled: it is silent peer=[::1]:7\n"
    );
}
