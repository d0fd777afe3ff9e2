"""EvoCL: gradient-free continual learning by evolution (Rypeść, arXiv 2504.01219)."""
