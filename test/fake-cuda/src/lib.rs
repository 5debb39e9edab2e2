//! A stand-in CUDA driver for tests.
