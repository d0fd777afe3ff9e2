# Fine-tuning on the MLP that all compared methods share
data: {source: mnist}
method:
  name: finetune
  backbone: mlp
  widths: [512]
  latent: 64
  train: {epochs: 2}
