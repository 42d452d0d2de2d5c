"""Poses, the transform buffer and odometry."""
