# PASS on the bundled digits, offline
data: {source: digits}
method:
  name: pass
  train: {epochs: 20}
  finetune: {epochs: 40, lr: 3e-3}
  distillation: 3
