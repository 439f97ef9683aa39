//! What the InfiniBand commands say before they reach a fabric.

use std::process::Command;

#[test]
fn bad_arguments_and_missing_ports_are_named() {
    for (arguments, reason) in [
        ("sa node", "--guid <GUID>|--lid <LID>"),
        ("sa node --guid 0x1 --lid 1", "cannot be used with"),
        ("sa node --guid 12345", "not a GUID"),
        ("sa path --lid 65536", "not a LID"),
        ("sa watch --sim-node h1", "--sim <SOCKET-NAME>"),
        ("discover --sim nobody --device mlx5_0", "cannot be used with"),
        ("discover --json --graphviz", "cannot be used with"),
        ("sa nodes --device soft", "RoCE has no subnet administrator"),
        ("counters --sim nobody-has-this-name", "start ibsim"),
    ] {
        let mut command = Command::new(env!("CARGO_BIN_EXE_rdmactl"));
        let output = command.args(arguments.split(' ')).output().unwrap();
        assert!(!output.status.success() && output.stdout.is_empty(), "{arguments}: {output:?}");
        assert!(
            String::from_utf8_lossy(&output.stderr).contains(reason),
            "{arguments}: {output:?}"
        );
    }
}
