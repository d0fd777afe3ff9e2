# Joint training on the MLP that all compared methods share
data: {source: mnist}
method:
  name: joint
  backbone: mlp
  widths: [512]
  latent: 64
  train: {epochs: 5, lr: 1e-3}
