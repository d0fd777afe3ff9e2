# DS-AL on the MLP that all compared methods share
data: {source: mnist}
method:
  name: dsal
  backbone: mlp
  widths: [512]
  latent: 64
  ridge: 0.003
  train: {epochs: 1, lr: 1e-4}
