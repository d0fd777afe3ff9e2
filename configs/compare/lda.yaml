# LDA on the MLP that all compared methods share
data: {source: mnist}
method:
  name: lda
  backbone: mlp
  widths: [512]
  latent: 64
  train: {epochs: 1, lr: 1e-4}
