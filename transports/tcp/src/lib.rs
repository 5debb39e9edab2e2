//! UCR's TCP transport.
