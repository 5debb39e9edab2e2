//! UCX's C interface on UCR.
