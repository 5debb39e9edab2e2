//! UCR's CUDA transports.
