"""The backbone node, and the infrastructure that all nodes share."""
