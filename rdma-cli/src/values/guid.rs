//! GUIDs.

use rdma_mad::Guid;

/// Reads a GUID as the library does, or as ibnetdiscover prints it: `"H-0002c90300a1b2c3"` for a
/// host's adapter, with `S` for a switch and `R` for a router, and `(2c90300a1b2c4)` for a port.
pub fn parse(text: &str) -> Result<Guid, String> {
    let lower = text.trim().trim_matches('"').to_ascii_lowercase();
    let hex_digits = (["h-", "s-", "r-"].iter().find_map(|prefix| lower.strip_prefix(prefix)))
        .or_else(|| lower.strip_prefix('(')?.strip_suffix(')'))
        // Bare digits could be decimal, unless there is a letter among them.
        .or_else(|| lower.contains(|c| matches!(c, 'a'..='f')).then_some(&lower));
    let in_hex = hex_digits.and_then(|digits| format!("0x{digits}").parse().ok());
    (in_hex.or_else(|| lower.parse().ok()))
        .map_or_else(|| text.parse::<Guid>().map_err(|error| error.to_string()), Ok)
}
