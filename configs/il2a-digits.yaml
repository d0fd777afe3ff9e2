# IL2A on the bundled digits, offline
data: {source: digits}
method:
  name: il2a
  train: {epochs: 20}
  finetune: {epochs: 40}
  distillation: 3
  replay: 10
