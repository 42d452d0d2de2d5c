"""Occupancy layers, their combination, grid warping and the scan."""
