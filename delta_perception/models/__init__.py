"""Model files, and the encoder of each model family."""
