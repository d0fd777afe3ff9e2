"""The one training loop, its form for classifiers, and the workspace that runs it on the pool."""
