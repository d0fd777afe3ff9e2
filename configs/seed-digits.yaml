# SEED on the bundled digits, offline
data: {source: digits}
method:
  name: seed
  backbone: convnet
  latent: 32
  experts: 3
  train: {epochs: 10, augment: []}
  finetune: {augment: []}
  mirror: false
