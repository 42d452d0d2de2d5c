"""Depth images: the range layer of floor and obstacles, and range refinement of detected objects."""
