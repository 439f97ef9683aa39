//! Every spelling with its meaning, and its near misses with the words that name their cause. The
//! only name that is looked up is `localhost`.

use super::address::{self, Endpoint};
use super::time::Bare;
use super::{guid, size, time};

#[track_caller]
fn check(
    parse: impl Fn(&str) -> Result<String, String>,
    spellings: &[(&str, &[&str])],
    near_misses: &[(&str, &str)],
) {
    for (meaning, texts) in spellings {
        for text in texts.iter().flat_map(|text| [text.to_string(), format!(" {text}\r\n")]) {
            assert_eq!(parse(&text).as_deref(), Ok(*meaning), "{text:?}");
        }
    }
    for (text, words) in near_misses {
        let outcome = parse(text);
        assert!(outcome.as_ref().is_err_and(|error| error.contains(words)), "{text}: {outcome:?}");
    }
}

#[test]
fn sizes() {
    check(
        |text| Ok(size::parse(text, 1..=1 << 30)?.to_string()),
        &[
            ("4096", &["4096", "4k", "4K", "4 K", "4KiB", "4kib", "0x1000", "0X1000", "4096B"]),
            ("65536", &["64K", "64Ki"]),
            ("1048576", &["1M", "1m", "1MiB", "1024K"]),
            ("1572864", &["1.5M"]),
            ("1073741824", &["1G"]),
            ("27", &["0x1B"]),
        ],
        &[
            ("64KB", "1000 or of 1024; write 64K"),
            ("64Q", "not a unit of size"),
            ("K", "not a size"),
            ("", "not a size"),
            ("1,5M", "not a size"),
            ("0xg", "not a unit"),
            ("1.5", "whole number"),
            ("0", "not in 1..="),
            ("-4k", "not in 1..="),
            ("2G", "not in 1..=1073741824"),
            ("99999999999999999999999", "not in 1..="),
        ],
    );
}

#[test]
fn lists_of_sizes() {
    check(
        |text| Ok(format!("{:?}", size::parse_list(text, 1..=1 << 30)?)),
        &[
            ("[64]", &["64", "64..64"]),
            ("[64, 128, 256]", &["64..256", "64,128,256", "64, 128..256"]),
            ("[1000, 2000, 3072]", &["1000..3K"]),
            ("[100, 200]", &["100,200"]),
        ],
        &[
            ("1M..64", "runs backwards"),
            ("64..", "not a size"),
            ("64,", "not a size"),
            ("64-1M", "not a size"),
            ("65,536", "without one"),
            ("1,000", "without one"),
            ("1..1G,1..1G,1..1G", "at most 64"),
        ],
    );
}

#[test]
fn times() {
    let parse =
        |bare| move |text: &str| Ok(format!("{:?}", time::parse(text, bare, 0.001..=7200.0)?));
    let with_units: [(_, &[_]); 4] = [
        ("200ms", &["200ms", "200 ms", "200MS", "0.2s", "200000us", "200000µs"]),
        ("1s", &["1s", "1sec", "1000ms"]),
        ("90s", &["1.5m", "1.5min"]),
        ("3600s", &["1h"]),
    ];
    let near_misses = [
        ("1d", "not a unit of time"),
        ("1,5s", "not a time"),
        ("ms", "not a time"),
        ("NaN", "not a time"),
        ("0", "from 0.001 to 7200 seconds"),
        ("-1s", "out of range"),
        ("1e999s", "out of range"),
    ];
    for bare in [Bare::Seconds, Bare::Milliseconds] {
        check(parse(bare), &with_units, &near_misses);
    }
    check(parse(Bare::Seconds), &[("2s", &["2"]), ("100ms", &[".1", "1e-1"])], &[]);
    check(parse(Bare::Milliseconds), &[("2ms", &["2"])], &[]);
}

#[test]
fn endpoints() {
    let spellings: [(_, &[_]); 12] = [
        ("192.0.2.1:7174", &["192.0.2.1", "192.0.2.1:7174", "[192.0.2.1]"]),
        ("192.0.2.1:9", &["192.0.2.1:9"]),
        ("127.1:9", &["127.1:9"]),
        ("node-7.example:7174", &["node-7.example", "node-7.example:7174"]),
        ("[::1]:7174", &["::1", "[::1]", "[::1]:7174", "0:0:0:0:0:0:0:1"]),
        ("[fd00:1::2]:7174", &["fd00:1::2", "[FD00:1::2]"]),
        ("[fd00:1::2]:5", &["[fd00:1::2]:5", "fd00:1::2:5"]),
        ("[fd00:1::2]:17471", &["fd00:1::2:17471"]),
        ("[fd00:1::2:5]:7174", &["[fd00:1::2:5]"]),
        ("[fd00:1::2:a]:7174", &["fd00:1::2:a"]),
        (
            "[fe80::1%1]:7174",
            &["fe80::1%lo", "[fe80::1%lo]", "[fe80::1%1]:7174", "fe80::1%lo:7174"],
        ),
        ("[fe80::1:2%1]:7174", &["fe80::1:2%lo"]),
    ];
    let near_misses = [
        ("", "not an address"),
        ("192.0.2.256", "not an address"),
        ("192.0.2.1.7471", "not an address"),
        ("192.0.2", "four numbers"),
        ("192.0.2.010", "no leading zeros"),
        ("192.0.2.1/24", "not an address"),
        ("fd00::1::2", "not an address"),
        ("rdma://node7:1", "not an address"),
        ("192.0.2.1:", "not a port"),
        ("node7:http", "not a port"),
        ("192.0.2.1:65536", "0 to 65535"),
        ("192.0.2.1%lo", "only an IPv6 address"),
        ("[::1", "] is missing"),
        ("[::1]7471", "write a colon"),
        ("fe80::1%nowhere", "cannot find the interface \"nowhere\""),
    ];
    let remote = |text: &str| Ok(Endpoint::remote(text, 7174)?.to_string());
    let local = |text: &str| Ok(Endpoint::local(text, 7174)?.to_string());
    check(remote, &spellings, &near_misses);
    check(local, &spellings, &near_misses);
    check(remote, &[], &[("7471", "write HOST:7471"), (":7471", "no host")]);
    check(
        local,
        &[("0.0.0.0:7471", &["7471", ":7471"]), ("[::]:7174", &["::", "[::]", ":::7174"])],
        &[("70000", "0 to 65535")],
    );
}

#[test]
fn only_an_address_with_two_readings_gets_a_remark() {
    let remark = |text| Endpoint::remote(text, 7174).unwrap().remark;
    let both = remark("fd00:1::2:5").unwrap();
    assert!(both.contains("[fd00:1::2]:5") && both.contains("[fd00:1::2:5]"), "{both}");
    assert_eq!(remark("fd00:::1").unwrap(), "fd00:::1 is taken to mean [fd00::]:1");
    assert_eq!(remark("127.1:9").unwrap(), "127.1:9 is taken to mean 127.0.0.1:9");
    for text in ["fd00:1::2", "[fd00:1::2]:5", "[fd00:1::2:5]", "fd00:1::2:17471", "::ffff:1.2.3.4"]
    {
        assert_eq!(remark(text), None, "{text}");
    }
}

#[test]
fn a_source_lends_its_interface_to_an_ipv6_server_that_names_no_other() {
    let in_zone = |text| Endpoint::remote(text, 9).unwrap().in_zone(3).map(|at| at.to_string());
    for text in ["fe80::1", "fe80::1%3"] {
        assert_eq!(in_zone(text).as_deref(), Some("[fe80::1%3]:9"));
    }
    assert_eq!(["fe80::1%4", "192.0.2.1", "node7"].map(in_zone), [None, None, None]);
}

#[test]
fn addresses_without_ports() {
    check(
        |text| Ok(address::ip(text)?.to_string()),
        &[
            ("127.0.0.1", &["127.0.0.1", "127.0.0.1/8", "::ffff:7f00:1", "localhost"]),
            ("fd00::2:5", &["fd00::2:5", "[fd00::2:5]"]),
        ],
        &[
            ("10.0.0", "not a GID"),
            ("127.0.0.1:7471", "has a port"),
            ("fe80::1%lo", "no interface can be named here"),
            ("fe80::1%nowhere", "cannot find the interface"),
        ],
    );
}

#[test]
fn guids() {
    let spellings = [
        "0x0002c90300a1b2c3",
        "0X2C90300A1B2C3",
        "0002:c903:00a1:b2c3",
        "00:02:c9:03:00:a1:b2:c3",
        "0002c90300a1b2c3",
        "2c90300a1b2c3",
        "(2c90300a1b2c3)",
        "H-0002c90300a1b2c3",
        "\"S-0002c90300a1b2c3\"",
        "R-0002c90300a1b2c3",
    ];
    check(
        |text| Ok(guid::parse(text)?.to_string()),
        &[("0x0002c90300a1b2c3", &spellings), ("0x0000000000100005", &["(100005)"])],
        &["100005", "H-", "X-0002c90300a1b2c3", "H-10002c90300a1b2c3", "node7"]
            .map(|text| (text, "not a GUID")),
    );
}
