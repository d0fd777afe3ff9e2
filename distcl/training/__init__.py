"""The one training loop, and its form for classifiers."""
