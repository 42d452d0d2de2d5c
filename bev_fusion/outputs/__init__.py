"""Converts a FusionResult to output messages and RViz markers. Does not import ROS."""
