//! What `rdmactl vnic` says about bad arguments, all before it would make an interface.

use std::process::Command;

#[test]
fn a_bad_argument_is_named() {
    let good = "--tap vnic0 --listen 127.0.0.1 --lid 1 --peer 2=127.0.0.2 --switch 1";
    for (part, bad, words) in [
        ("--lid 1", "", "--lid"),
        ("--lid 1", "--lid 0xF00000", "1 to 0xefffff"),
        ("--lid 1", "--lid ab", "hex after 0x"),
        ("127.0.0.1", "0.0.0.0", "one host"),
        ("2=127.0.0.2", "127.0.0.2", "LID=IP"),
        ("2=127.0.0.2", "2=127.0.0", "not an address"),
        ("2=127.0.0.2", "2=::1", "IP version"),
        ("2=127.0.0.2", "2=127.0.0.2 0x2=127.0.0.3", "two peers have the LID 2"),
        (good, "--tap vnic0 --lid 1 --listen fe80::1%1 --peer 2=fe80::2%2", "two interfaces"),
        ("--switch 1", "--mtu 64K", "65536 bytes is not in"),
        ("--switch 1", "--switch 4096", "0 to 4095"),
        ("--switch 1", "--device none", "--device: "),
        ("--switch 1", "--config vnic.toml", "cannot be used with"),
        (good, "--config absent.toml", "cannot read absent.toml"),
        (good, "--config /dev/zero", "1 MiB"),
    ] {
        let arguments = format!("vnic {}", good.replace(part, bad));
        let mut rdmactl = Command::new(env!("CARGO_BIN_EXE_rdmactl"));
        let output = rdmactl.args(arguments.split_whitespace()).output().unwrap();
        let error = String::from_utf8_lossy(&output.stderr);
        assert!(!output.status.success() && error.contains(words), "{arguments}: {error}");
    }
}
