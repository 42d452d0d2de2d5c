"""Scores a bag against labels, measured ranges or the dense network, and reports on it."""
