# EvoCL on CIFAR-100 in 5 tasks
data: {source: cifar100}
scenario: {class_order: icarl}
method:
  name: evocl
  latent: 128
  train: {epochs: 10, lr: 3e-3, augment: [crop, flip]}
  generations: 100
  round: 50
  buffer: 256
  probes: {clusters: 2, rank: 24}
