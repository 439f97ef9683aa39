//! An embedded memory registration. Only memory that peers may access needs a key.

use std::sync::Arc;

use crate::buffer::{Access, Location, Medium};
use crate::error::{Error, ErrorKind, Result};
use crate::host;
use crate::provider::api;
use crate::transport::{KeyTable, Region};

pub(crate) struct Registration(Option<Exposed>);

struct Exposed {
    key: u32,
    keys: Arc<KeyTable>,
}

impl Registration {
    pub(super) fn new(keys: &Arc<KeyTable>, memory: Location, access: Access) -> Result<Self> {
        if memory.medium != Medium::Host {
            let message = "the embedded provider cannot reach a device's memory; use an adapter, \
                           or copy through the host's memory";
            return Err(Error::new(ErrorKind::Unsupported, message));
        }
        if !access.admits_peers() {
            return Ok(Self(None));
        }
        let region = Arc::new(Region { access, memory: memory.span });
        loop {
            let key = host::random()? as u32;
            if keys.insert(key, &region) {
                return Ok(Self(Some(Exposed { key, keys: keys.clone() })));
            }
        }
    }
}

impl api::Registration for Registration {
    fn local_key(&self) -> u32 {
        0
    }

    fn remote_key(&self) -> u32 {
        self.0.as_ref().map_or(0, |exposed| exposed.key)
    }

    fn can_have_windows(&self) -> bool {
        true
    }

    fn deregister(self) -> Result<()> {
        if let Some(Exposed { key, keys }) = self.0 {
            keys.remove(key);
        }
        Ok(())
    }
}

/// A window is a registration in its queue pair's own table, so it needs no posted request.
impl api::Window for Registration {
    fn remote_key(&self) -> u32 {
        api::Registration::remote_key(self)
    }

    fn close(self, _: bool) -> Result<()> {
        api::Registration::deregister(self)
    }
}
