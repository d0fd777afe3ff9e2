# SSRE on the MLP that all compared methods share
data: {source: mnist}
method:
  name: ssre
  backbone: mlp
  widths: [512]
  latent: 64
  train: {epochs: 1, lr: 1e-4}
  finetune: {epochs: 2, lr: 1e-3}
  distillation: 100
