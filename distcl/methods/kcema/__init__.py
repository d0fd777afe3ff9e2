"""Instance-incremental learning, based on KC-EMA (Nie et al., arXiv 2406.03065). Its formulas are reconstructed."""
