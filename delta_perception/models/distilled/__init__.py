"""The encoder of a model that `delta-perception fit` created."""
