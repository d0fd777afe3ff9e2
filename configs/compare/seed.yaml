# SEED on the MLP that all compared methods share
data: {source: mnist}
method:
  name: seed
  backbone: mlp
  widths: [512]
  latent: 64
  experts: 3
  mirror: false
  train: {epochs: 1}
  finetune: {epochs: 1}
