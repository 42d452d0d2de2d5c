"""Decoders, which convert pooled features into detections and occupancy."""
