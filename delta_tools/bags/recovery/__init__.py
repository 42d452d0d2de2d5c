"""Readers for storage files whose index is missing or corrupt."""
