# FeTrIL on the bundled digits, offline
data: {source: digits}
method:
  name: fetril
  train: {epochs: 20}
