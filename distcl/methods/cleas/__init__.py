"""CLEAS: continual learning with a neuron-level architecture search (Gao et al., arXiv 2006.04027)."""
