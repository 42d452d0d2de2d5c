"""The encoder of the default model family: a 2D detector whose boxes are projected to the ground."""
