# LwF on the bundled digits, offline
data: {source: digits}
method:
  name: lwf
  train: {epochs: 20}
