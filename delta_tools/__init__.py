"""The `delta-perception` command line, and its code to read, write, visualize and evaluate recordings."""
