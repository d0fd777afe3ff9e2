# SSRE on the bundled digits, offline
data: {source: digits}
method:
  name: ssre
  train: {epochs: 20}
  finetune: {epochs: 40}
  distillation: 3
  threshold: 0.9
