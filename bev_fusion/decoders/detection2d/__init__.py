"""The decoder of the default model family: merges the cameras' observations into 3D boxes."""
