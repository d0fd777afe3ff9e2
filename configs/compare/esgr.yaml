# ESGR on the MLP that all compared methods share
data: {source: mnist}
method:
  name: esgr
  backbone: mlp
  widths: [512]
  latent: 64
  per_class: 2000
