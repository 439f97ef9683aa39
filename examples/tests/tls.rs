//! The TLS example. It is apart from the other services, because its cryptography needs
//! instructions that the emulated CPU of the Soft-RoCE guest may lack.

mod support;

use support::{Server, example, text_of_success};

#[test]
fn rustls_runs_on_a_stream_and_turns_a_plain_client_away() {
    let server = Server::start(example("tls").arg("--listen"));
    let client = |name| example(name).args(["--connect", &server.address]).output().unwrap();
    assert!(!client("http").status.success());
    assert_eq!(text_of_success(client("tls")).trim(), "900000 bytes echoed intact over TLSv1_3");
}
