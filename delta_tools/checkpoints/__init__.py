"""Converts published BEV checkpoints to model files, for `delta-perception import-checkpoint`."""
