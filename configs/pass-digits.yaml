# PASS on the bundled digits, offline
data: {source: digits}
method:
  name: pass
  train: {epochs: 20}
  finetune: {epochs: 40}
