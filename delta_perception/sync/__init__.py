"""Routes sensor messages and synchronizes them into frame sets."""
