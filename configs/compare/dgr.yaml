# DGR on the MLP that all compared methods share
data: {source: mnist}
method:
  name: dgr
  backbone: mlp
  widths: [512]
  latent: 64
  per_class: 2000
