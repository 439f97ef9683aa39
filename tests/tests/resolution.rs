//! Layer-2 resolution, in the network that `tests/system/suites/resolution` builds.

use std::pin::pin;
use std::process::Command;
use std::time::Duration;

use rdma_async::{Device, ErrorKind, NextHop, Resolver, Result};
use rdma_tests::*;

async fn resolve(destination: &str, timeout: Duration) -> Result<NextHop> {
    let port = &Device::open(Device::SOFT)?.ports()?[0];
    let source = port.gids().iter().find(|entry| entry.gid() == "10.0.0.2".parse().unwrap());
    let resolver = Resolver::new().timeout(timeout);
    resolver.resolve(port, source.unwrap().index(), destination.parse()?).await
}

fn ip(arguments: &str) -> String {
    let output = Command::new("ip").args(arguments.split(' ')).output().unwrap();
    assert!(output.status.success(), "ip {arguments}");
    String::from_utf8(output.stdout).unwrap()
}

#[test]
#[ignore = "needs the resolution suite's namespaces"]
fn no_route_and_silence_are_different_errors() {
    run(async {
        let no_route = resolve("10.60.0.1", Duration::MAX).await;
        assert_fails(no_route, ErrorKind::Unreachable, &["10.60.0.1", "ip route"]);
        let silent = resolve("10.0.0.98", Duration::from_secs(1)).await;
        assert_fails(silent, ErrorKind::TimedOut, &["10.0.0.98", "near0"]);
    });
}

/// The neighbour is brought up from the resolver's own thread, so that cannot have been blocked.
#[test]
#[ignore = "needs the resolution suite's namespaces"]
fn a_neighbour_that_appears_after_the_kernel_gave_up_is_found() {
    run(async {
        let mut resolving = pin!(resolve("10.0.0.97", Duration::MAX));
        // The kernel gives up after three unanswered requests, a second apart.
        assert!(tokio::time::timeout(Duration::from_secs(4), &mut resolving).await.is_err());
        ip("-n peer address add 10.0.0.97/24 dev far0");
        let mac = resolving.await.unwrap().mac().to_string();
        assert!(ip("-n peer link show far0").contains(&mac), "{mac}");
    });
}
