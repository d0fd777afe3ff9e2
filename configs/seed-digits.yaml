# SEED on the bundled digits, offline
data: {source: digits}
method:
  name: seed
  backbone: convnet
  latent: 32
  experts: 3
  mirror: false
