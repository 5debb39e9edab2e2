//! UCR's same-host transports.
