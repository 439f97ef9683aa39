//! Keeps the memory of tables in proportion to what is in them.

use std::collections::HashMap;
use std::hash::{BuildHasher, Hash};

/// Frees most of a table's memory once a burst of connections has left it nearly empty.
pub(crate) fn shrink_if_sparse<K: Eq + Hash, V, S: BuildHasher>(table: &mut HashMap<K, V, S>) {
    if table.capacity() > 8 * table.len().max(4) {
        table.shrink_to(2 * table.len());
    }
}
