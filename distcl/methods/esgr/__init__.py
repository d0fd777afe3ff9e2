"""ESGR: exemplar-supported generative reproduction (He et al., BMVC 2018), and its baselines DGR and iCaRL."""
