//! Sizes in bytes. K, M and G are powers of 1024, as they are in perftest.

use std::ops::RangeInclusive;

use super::{number, split_unit};

/// The most sizes in one list.
const MAX_SIZES: usize = 64;

/// Reads a size such as `4096`, `0x1000`, `4k`, `1.5M` or `1MiB`.
pub fn parse(text: &str, range: RangeInclusive<u32>) -> Result<u32, String> {
    let bytes = number(text).map_or_else(|| with_unit(text), |bytes| Ok(bytes as f64))?;
    if !(f64::from(*range.start())..=f64::from(*range.end())).contains(&bytes) {
        return Err(format!("{bytes} bytes is not in {range:?}"));
    }
    if bytes.fract() != 0.0 {
        return Err(format!("{bytes} is not a whole number of bytes"));
    }
    Ok(bytes as u32)
}

fn with_unit(text: &str) -> Result<f64, String> {
    let (digits, unit) = split_unit(text);
    let count: f64 = digits
        .parse()
        .map_err(|_| format!("{text:?} is not a size; write it like 4096, 0x1000, 64K or 1MiB"))?;
    let power = match unit.as_str() {
        "" | "b" => 0,
        "k" | "ki" | "kib" => 1,
        "m" | "mi" | "mib" => 2,
        "g" | "gi" | "gib" => 3,
        "kb" | "mb" | "gb" => {
            let prefix = unit[..1].to_uppercase();
            return Err(format!(
                "{prefix}B could count in powers of 1000 or of 1024; write {digits}{prefix} for \
                 powers of 1024, or the number of bytes"
            ));
        }
        _ => return Err(format!("{unit:?} is not a unit of size; use K, M or G")),
    };
    Ok(count * f64::from(1 << (10 * power)))
}

/// Reads sizes with commas between them. `FIRST..LAST` stands for FIRST, its doublings, and LAST.
pub fn parse_list(text: &str, range: RangeInclusive<u32>) -> Result<Vec<u32>, String> {
    if is_grouped_number(text) {
        return Err("a comma separates sizes here; write a number without one".into());
    }
    let mut sizes = Vec::new();
    for item in text.split(',') {
        let (first, last) = item.split_once("..").unwrap_or((item, item));
        let (first, last) = (parse(first, range.clone())?, parse(last, range.clone())?);
        if first > last {
            return Err(format!("{item:?} runs backwards; write the smaller size first"));
        }
        sizes.extend(doublings(first, last));
        if sizes.len() > MAX_SIZES {
            return Err(format!("there can be at most {MAX_SIZES} sizes"));
        }
    }
    Ok(sizes)
}

/// `first`, its doublings below `last`, and `last`.
pub fn doublings(first: u32, last: u32) -> impl Iterator<Item = u32> {
    let doubled = std::iter::successors(Some(first), |size| size.max(&1).checked_mul(2));
    doubled.take_while(move |&size| size < last).chain([last])
}

/// Whether the text is one large number with commas between its thousands, such as `65,536` or
/// `1,000`. A list such as `64,128` differs in that it makes neither a power of two nor a group
/// that starts with a zero.
fn is_grouped_number(text: &str) -> bool {
    let groups: Vec<_> = text.trim().split(',').collect();
    let is_digits = |group: &&str| group.bytes().all(|byte| byte.is_ascii_digit());
    groups.len() > 1
        && groups.iter().all(is_digits)
        && (1..=3).contains(&groups[0].len())
        && groups[1..].iter().all(|group| group.len() == 3)
        && (groups.iter().any(|group| group.starts_with('0'))
            || number(&groups.concat()).is_some_and(u64::is_power_of_two))
}
