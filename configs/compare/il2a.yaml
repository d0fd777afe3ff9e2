# IL2A on the MLP that all compared methods share
data: {source: mnist}
method:
  name: il2a
  backbone: mlp
  widths: [512]
  latent: 64
  train: {epochs: 1, lr: 1e-3}
  finetune: {epochs: 2, lr: 3e-3}
