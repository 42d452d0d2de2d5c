"""Runs a bag through the backbone and fusion stages, without a ROS graph."""
