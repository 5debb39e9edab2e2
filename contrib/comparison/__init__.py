"""The parts of contrib/compare."""
