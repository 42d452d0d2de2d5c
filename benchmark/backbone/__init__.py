"""Benchmarks of the engine. docs/benchmarks.md has the commands and the method."""
