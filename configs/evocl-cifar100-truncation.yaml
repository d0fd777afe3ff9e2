# EvoCL with the poster's search on CIFAR-100 in 5 tasks, on a laptop's budget
data: {source: cifar100}
scenario: {class_order: icarl}
method:
  name: evocl
  selection: truncation
  backbone: convnet
  widths: [32, 64, 128]
  latent: 256
  train: {epochs: 20, lr: 3e-3, augment: [crop, flip]}
  parents: 4
  offspring: 20
  generations: 40
  mutation: {steer: false, sigma: 3e-4, head: 1, adapter: 1}
  probes: {clusters: 0}
  buffer: 450
  alpha: 100
  head_penalty: 3e-3
