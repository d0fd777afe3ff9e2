# EWC on the MLP that all compared methods share
data: {source: mnist}
method:
  name: ewc
  backbone: mlp
  widths: [512]
  latent: 64
  train: {epochs: 2, optimizer: sgd, lr: 1e-2, clip: 1}
  fisher_images: 256
