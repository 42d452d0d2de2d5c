"""Benchmarks through real node processes."""
