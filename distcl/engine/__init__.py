"""Runs a config: reads its data, takes the method through the tasks, and measures it. Sweeps run many."""
