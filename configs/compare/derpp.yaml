# DER++ on the MLP that all compared methods share
data: {source: mnist}
method:
  name: derpp
  backbone: mlp
  widths: [512]
  latent: 64
  alpha: 0.3
  train: {epochs: 4}
