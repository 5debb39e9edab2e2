//! UCR's cross-crate tests.
