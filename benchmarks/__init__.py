"""Speed benchmarks and accuracy experiments. Each writes a small summary into `results/`."""
