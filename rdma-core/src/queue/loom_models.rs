//! Loom models of the completion path.
