//! The message in which a server tells its client why it stops, on one connection or on rails.

const KIND: u8 = 3;
/// The longest reason that is sent. A longer one is truncated.
const MAX_LEN: usize = 1024;

pub fn encode(why: &str) -> Vec<u8> {
    [&[KIND], &why.as_bytes()[..why.floor_char_boundary(MAX_LEN)]].concat()
}

/// Returns `None` for a message of another kind.
pub fn parse(message: &[u8]) -> Option<String> {
    Some(String::from_utf8_lossy(message.strip_prefix(&[KIND])?).into_owned())
}
