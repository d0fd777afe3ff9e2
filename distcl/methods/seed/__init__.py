"""SEED: selectively trained experts with Gaussian classifiers (Rypeść et al., ICLR 2024, arXiv 2401.10191)."""
