"""The encoder of lift-splat models, which learn a depth distribution and a context for each pixel."""
