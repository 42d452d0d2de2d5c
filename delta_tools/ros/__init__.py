"""The single-process node, the bag player and the launch files' shared code."""
