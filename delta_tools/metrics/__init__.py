"""Detection and occupancy metrics."""
