"""`delta-perception fit`: a fast model for one rig, learned from its own recordings."""
