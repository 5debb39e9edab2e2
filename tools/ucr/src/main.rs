//! The ucr command.

fn main() {}
