"""The CPU backend, which runs an execution plan with torch operations."""
