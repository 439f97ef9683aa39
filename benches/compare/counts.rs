//! What each way to post costs, in counts that do not depend on the machine's speed.

use crate::programs::{field, number_before, output_of};

/// The difference between a long run and a short one leaves out the start and the end.
fn each(count: usize, before: &str, flags: &str, read: impl Fn(&str) -> f64) -> f64 {
    let run =
        |count| read(&output_of(&format!("{before} compare overhead --count {count} {flags}")));
    (run(count + count / 10) - run(count / 10)).abs() / count as f64
}

pub fn instructions() {
    println!("| For each WRITE | Instructions | Allocations | System calls |\n|---|---|---|---|");
    let callgrind = "valgrind --tool=callgrind --callgrind-out-file=/dev/null";
    let instructions = |output: &str| {
        number_before(output.split_once("Collected :").map_or("", |found| found.1), "\n")
    };
    let [short, long] =
        [0.1, 1.0].map(|seconds| output_of(&format!("{callgrind} bare_loop 1 {seconds}")));
    let operations = field(&long, "operations") - field(&short, "operations");
    let bare = (instructions(&long) - instructions(&short)) / operations;
    println!("| Bare C loop | {bare:.0} | | |");
    for (case, setting, flags) in [
        ("Awaited", "", ""),
        ("In batches of 64", "", "--batch 64"),
        ("In a pipeline", "", "--way pipeline --depth 64"),
        ("Pending first, depth 1", "DOUBLE_DEFER=1", "--sleep"),
        ("Pending first, depth 64", "DOUBLE_DEFER=1", "--sleep --depth 64"),
    ] {
        let count = |tool: &str, read: &dyn Fn(&str) -> f64| {
            each(128_000, &format!("{setting} {tool}"), flags, read)
        };
        let allocations = count("", &|output| field(output, "allocations"));
        let calls = count("strace -f -c -U calls", &|output| number_before(output, "total"));
        let instructions = count(callgrind, &instructions);
        println!("| {case} | {instructions:.0} | {allocations:.3} | {calls:.3} |");
    }
}

pub fn doorbells() {
    println!("| Way to post | Messages for each doorbell and send completion |\n|---|---|");
    for (case, messages, flags) in [
        ("Futures, 64 at once", 1, "--depth 64"),
        ("Batches of 64", 1, "--batch 64"),
        ("A pipeline, depth 16", 1, "--way pipeline --depth 16"),
        ("A pipeline, depth 64", 1, "--way pipeline --depth 64"),
        ("`SendHalf`, `send_depth` 64", 1, "--way messages --depth 64"),
        ("A byte stream, flushed after each 64 bytes", 1, "--way stream --depth 16"),
        ("A byte stream in full messages", 1, "--way stream --size 32764 --depth 16"),
        ("The same with a window of 64, not 16", 1, "--way stream --size 32764 --depth 64"),
        ("Calls of 64 bytes, 64 in flight", 2, "--way calls --depth 64"),
        ("Calls that each fill a message, 64 in flight", 2, "--way calls --depth 64 --size 8000"),
    ] {
        let doorbells = each(32_000, "DOUBLE_DEFER=1", flags, |output| field(output, "doorbells"));
        println!("| {case} | {:.0} |", f64::from(messages) / doorbells);
    }
}
