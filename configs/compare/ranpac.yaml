# RanPAC on the MLP that all compared methods share
data: {source: mnist}
method:
  name: ranpac
  backbone: mlp
  widths: [512]
  latent: 64
  expansion: 1024
  train: {epochs: 1, batch_size: 128, optimizer: adam, lr: 1e-4, weight_decay: 0}
