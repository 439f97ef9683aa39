//! The examples at the end of `--help`, and shell completions.

use clap::CommandFactory;

use crate::{Command, Outcome, output};

/// Each example starts with the name of the subcommand whose help shows it.
const EXAMPLES: &[&str] = &[
    "devices --json",
    "doctor",
    "resolve 192.0.2.7",
    "resolve fe80::1 --from fd00::2",
    "capture --interface eth0 --count 100 --write frames.pcap",
    "ping --listen 127.0.0.1:7174",
    "ping 127.0.0.1 -c 10 -s 4K",
    "ping 127.0.0.1 --forever -i 200ms",
    "bench write --listen 127.0.0.1:7471",
    "bench write 127.0.0.1:7471 --size 64K --depth 16",
    "bench write 127.0.0.1 --size 64..1M --queue-pairs 4 --bidirectional",
    "bench send --loopback --latency",
    "bench call 127.0.0.1 --size 1M --depth 4",
    "copy --listen 127.0.0.1:7471 --output weights.bin",
    "copy model.bin 127.0.0.1:7471",
    "copy model.bin 10.0.0.2 10.1.0.2",
    "sa node --guid 0x0002c90300a1b2c3",
    "sa watch --json",
    "counters --lid 7",
    "counters --all --errors",
    "counters --all --errors --interval 10s",
    "discover --json",
    "discover --compare yesterday.json",
    "trace --from-lid 4 --guid H-0002c90300a1b2c3",
    "managers",
    "vnic --tap vnic0 --listen 10.0.0.1 --lid 1 --peer 2=10.0.0.2",
    "completions bash",
];

const ENVIRONMENT: &str = "\
Environment:
  RDMA_DEVICE         A device's name, `verbs` for any adapter, or `soft` for the embedded provider
  RDMA_SHARED_MEMORY  0 keeps the embedded provider's local peers on UDP; any-user shares with all
  RUST_LOG            What to log on standard error, such as `debug` [default: warn]";

fn listed<'a>(examples: impl Iterator<Item = &'a &'a str>) -> String {
    examples.fold("Examples:".to_owned(), |text, example| text + "\n  rdmactl " + example)
}

pub fn command() -> clap::Command {
    let with_examples = |command: clap::Command| {
        let own =
            EXAMPLES.iter().filter(|example| example.split(' ').next() == Some(command.get_name()));
        let text = listed(own);
        command.after_help(text)
    };
    let first =
        EXAMPLES.iter().filter(|example| example.contains("--loopback") || **example == "doctor");
    Command::command()
        .after_help(format!("{}\n\n{ENVIRONMENT}", listed(first)))
        .mut_subcommands(with_examples)
}

pub fn print_completions(shell: clap_complete::Shell) -> Outcome {
    let mut script = Vec::new();
    clap_complete::generate(shell, &mut command(), "rdmactl", &mut script);
    output::line(String::from_utf8(script)?.trim_end())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_subcommand_has_an_example_and_every_example_parses() {
        let parse = |example: &&str| {
            let matches =
                command().try_get_matches_from(["rdmactl"].into_iter().chain(example.split(' ')));
            matches
                .unwrap_or_else(|error| panic!("{example}: {error}"))
                .subcommand_name()
                .unwrap()
                .to_owned()
        };
        let shown: Vec<_> = EXAMPLES.iter().map(parse).collect();
        for name in Command::command().get_subcommands().map(clap::Command::get_name) {
            assert!(shown.iter().any(|shown| shown == name), "{name} has no example");
        }
    }
}
