"""Tunes a model's change thresholds on a recording, for `delta-perception tune`."""
