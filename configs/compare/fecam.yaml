# FeCAM on the MLP that all compared methods share
data: {source: mnist}
method:
  name: fecam
  backbone: mlp
  widths: [512]
  latent: 64
  unit_length: true
  shrink_diagonal: 1
  shrink_rest: 1
  train: {epochs: 1, lr: 1e-5}
