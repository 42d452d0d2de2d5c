"""The decoder of the models that `delta-perception fit` trains."""
