# DER++ on the bundled digits, offline
data: {source: digits}
method:
  name: derpp
  train: {epochs: 10, batch_size: 32}
  exemplars: 100
