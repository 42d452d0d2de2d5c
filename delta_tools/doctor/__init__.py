"""`delta-perception doctor`: diagnoses a rig, and draws images for verifying its calibration."""
