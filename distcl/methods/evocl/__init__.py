"""EvoCL: gradient-free continual learning by (μ+λ) evolution (Rypeść, arXiv 2504.01219)."""
