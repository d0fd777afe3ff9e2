# FeCAM on the bundled digits, offline
data: {source: digits}
method:
  name: fecam
  train: {epochs: 20}
