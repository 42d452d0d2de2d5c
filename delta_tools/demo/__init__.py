"""A public four-camera recording, played through the two nodes."""
