# FeCAM on the bundled digits, offline
data: {source: digits}
method:
  name: fecam
  train: {epochs: 1, lr: 1e-3}
