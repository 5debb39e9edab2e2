//! The contract between UCR and its transports.
