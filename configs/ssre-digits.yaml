# SSRE on the bundled digits, offline
data: {source: digits}
method:
  name: ssre
  train: {epochs: 20}
  finetune: {epochs: 40}
