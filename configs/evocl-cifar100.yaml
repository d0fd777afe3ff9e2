# EvoCL on CIFAR-100 in 5 tasks
data: {source: cifar100}
scenario: {class_order: icarl}
method:
  name: evocl
  backbone: convnet
  widths: [32, 64, 128]
  latent: 256
  train: {epochs: 40, lr: 3e-3, weight_decay: 0.1, augment: [crop, flip]}
  rotations: true
  temperature: 0.125
  frozen_stages: 3
  generations: 300
  batch_size: 256
  step: 6e-4
  probes: {clusters: 1, rank: 48, shared_rank: 1024, jitter: 0.5, mirrored: true}
  buffer: 32
  head_penalty: 3e-3
