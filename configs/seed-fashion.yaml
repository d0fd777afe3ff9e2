# SEED on Fashion-MNIST in 5 tasks
data: {source: fashion-mnist}
method:
  name: seed
  backbone: lenet
  widths: [16, 32]
  experts: 3
  train: {epochs: 3, augment: [flip]}
  finetune: {epochs: 2, augment: [flip]}
