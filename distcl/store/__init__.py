"""The run folder and its checkpoints. Only the driver writes them."""
