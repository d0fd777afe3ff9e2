# Experience replay on the MLP that all compared methods share
data: {source: mnist}
method:
  name: replay
  backbone: mlp
  widths: [512]
  latent: 64
  train: {epochs: 4}
