"""The decoder of lift-splat models: pooling, a convolutional BEV network and postprocessing."""
