"""The `photos` preset: `python -m benchmarks.photos PART...`. The data sets are read from `$DISTCL_DATA`."""
