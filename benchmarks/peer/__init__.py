"""distcl beside Avalanche, from the start of a command to its end: `python -m benchmarks.peer [CASE...]`."""
