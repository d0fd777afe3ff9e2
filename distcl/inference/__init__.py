"""Uses a finished run's model."""
