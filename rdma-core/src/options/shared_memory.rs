//! With whom the embedded provider may share memory.

use crate::error::{Error, Result};

const VARIABLE: &str = "RDMA_SHARED_MEMORY";

/// Which peers on this host the embedded provider reaches through shared memory, and not UDP.
///
/// Both ends must allow it. Without an option, `RDMA_SHARED_MEMORY` chooses: `0`, `1` or `any-user`.
/// Its `0` overrides any option, so that an operator can always turn shared memory off.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum SharedMemory {
    /// None.
    Off,
    /// Processes of the same user.
    #[default]
    SameUser,
    /// Processes of any user. They can reach no more memory than over UDP, but a hostile one can
    /// block a thread of this process. Use this only where local users are trusted not to.
    AnyUser,
}

impl SharedMemory {
    /// What holds, given the option that was `chosen` and the environment.
    pub(crate) fn resolve(chosen: Option<Self>) -> Result<Self> {
        let value = std::env::var_os(VARIABLE).unwrap_or_default();
        match Self::parse(&value.to_string_lossy())? {
            Self::Off => Ok(Self::Off),
            from_environment => Ok(chosen.unwrap_or(from_environment)),
        }
    }

    fn parse(value: &str) -> Result<Self> {
        match &*value.trim().to_ascii_lowercase().replace('_', "-") {
            "0" | "off" | "false" | "no" => Ok(Self::Off),
            "" | "1" | "on" | "true" | "yes" | "same-user" => Ok(Self::SameUser),
            "any-user" => Ok(Self::AnyUser),
            _ => Err(Error::invalid(format!("{VARIABLE} must be 0, 1 or any-user, not {value:?}"))),
        }
    }
}

#[test]
fn the_variable_is_read_as_people_type_it() {
    for (value, expected) in [
        ("0", SharedMemory::Off),
        (" False\r", SharedMemory::Off),
        ("", SharedMemory::SameUser),
        ("ON", SharedMemory::SameUser),
        ("any_user", SharedMemory::AnyUser),
    ] {
        assert_eq!(SharedMemory::parse(value).unwrap(), expected, "{value:?}");
    }
    let error = SharedMemory::parse("2").unwrap_err().to_string();
    assert!(error.contains(VARIABLE) && error.contains("\"2\""), "{error}");
}
