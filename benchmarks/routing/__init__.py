"""Compares routing policies in the simulator. See docs/results.md."""
