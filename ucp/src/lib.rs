//! Unified Communication in Rust: messages and remote memory for host and GPU buffers.
