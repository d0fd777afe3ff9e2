# iCaRL on the MLP that all compared methods share
data: {source: mnist}
method:
  name: icarl
  backbone: mlp
  widths: [512]
  latent: 64
  train: {epochs: 10}
  per_class: 1000
