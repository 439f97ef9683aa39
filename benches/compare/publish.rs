//! Writes tables into the performance page, and copies some of their rows to the README.

use std::error::Error;
use std::fs;

const PAGE: &str = "docs/performance.md";
const README: &str = "README.md";

/// The README's rows: a name, and the part, the case and the start of the baseline on the page.
const HEADLINES: &[[&str; 4]] = &[
    ["Call of 64 bytes on one host", "calls_shared_memory", "64 bytes, one at a time", "tarpc"],
    ["The same, 64 in flight", "calls_shared_memory", "64 bytes, 64 in flight", "tarpc"],
    ["Round trip on one host, both spinning", "shared_memory", "64-byte round trip", "UCX"],
    ["The same, both sleeping", "shared_memory", "The same, sleeping at once", "tokio"],
    ["Round trip over UDP, both spinning", "udp", "64-byte round trip", "UCX over TCP"],
    ["The same, both sleeping", "udp", "The same, sleeping at once", "tokio TCP"],
    ["1 MiB WRITEs over UDP", "udp", "1 MiB WRITEs, 4 in flight", "tokio TCP"],
    ["Awaited WRITE, on a libibverbs double", "overhead", "One awaited WRITE, depth 1", "Bare"],
    ["The same in a pipeline", "overhead", "A pipeline, depth 64", "Bare"],
];

pub fn publish(part: &str) -> Result<(), Box<dyn Error>> {
    let tables = std::io::read_to_string(std::io::stdin())?;
    let page = replace(&fs::read_to_string(PAGE)?, part, &tables)?;
    fs::write(PAGE, &page)?;
    let readme = replace(&fs::read_to_string(README)?, "headlines", &headlines(&page)?)?;
    Ok(fs::write(README, readme)?)
}

/// Returns the text up to a part's tables, the tables, and the text after them.
fn split<'a>(text: &'a str, part: &str) -> Result<[&'a str; 3], String> {
    let marker = format!("<!-- {part} -->\n");
    let start = text.find(&marker).ok_or(format!("there is no line {marker}"))? + marker.len();
    let len = text[start..].find("<!-- end -->").ok_or(format!("{part} has no end"))?;
    Ok([&text[..start], &text[start..][..len], &text[start + len..]])
}

fn replace(text: &str, part: &str, tables: &str) -> Result<String, String> {
    let [before, _, after] = split(text, part)?;
    Ok(format!("{before}\n{}\n\n{after}", tables.trim()))
}

fn headlines(page: &str) -> Result<String, String> {
    let mut table = "| | Ours | Baseline | Ratio (middle half) |\n|---|---|---|---|\n".to_owned();
    for &[name, part, case, baseline] in HEADLINES {
        let tables = split(page, part)?[1];
        // A new part has no table until its first run.
        if tables.is_empty() {
            continue;
        }
        let [ours, theirs, ratio] = find(tables, case, baseline)
            .ok_or(format!("{part} has no row for \"{case}\" beside {baseline}"))?;
        table += &format!("| {name} | {ours} | {theirs} | {ratio} |\n");
    }
    Ok(table)
}

/// Our figure, the baseline's, and their ratio. A case's further baselines are in rows that start with
/// two blanks.
fn find<'a>(table: &'a str, case: &str, baseline: &str) -> Option<[&'a str; 3]> {
    let cells = |line: &'a str| Vec::from_iter(line.split('|').skip(1).map(str::trim));
    let mut rows = table.lines().map(cells).filter(|row| row.len() > 3);
    let first = rows.find(|row| row[0] == case)?;
    let further = rows.take_while(|row| row[0].is_empty());
    let ours = first[1];
    let row = [first].into_iter().chain(further).find(|row| row[2].starts_with(baseline))?;
    Some([ours, row[2], row[3]])
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_named_part_is_replaced_and_a_row_is_found_within_its_case() {
        let page = "a\n<!-- one -->\nold\n<!-- end -->\n<!-- two -->\nold\n<!-- end -->\n";
        let table = "| A | 1 | x, 2 | 0.5 |\n| | | y, 4 | 0.25 |\n| B | 3 | z, 3 | 1 |";
        let page = replace(page, "two", table).unwrap();
        assert_eq!(split(&page, "one").unwrap()[1], "old\n");
        let table = split(&page, "two").unwrap()[1];
        assert_eq!(
            (find(table, "A", "y"), find(table, "A", "z")),
            (Some(["1", "y, 4", "0.25"]), None)
        );
        assert!(replace(&page, "three", "").is_err());
    }

    #[test]
    fn the_readme_has_the_figures_of_the_page() {
        let (page, readme) =
            (include_str!("../../docs/performance.md"), include_str!("../../README.md"));
        assert_eq!(split(readme, "headlines").unwrap()[1].trim(), headlines(page).unwrap().trim());
    }
}
