"""ESGR: exemplar-supported generative reproduction (He et al., BMVC 2018)."""
