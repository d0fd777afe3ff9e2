# ESGR as published: ImageNet-Dogs at 64×64, 10 breeds a task; give data.source=PATH
data: {source: imagenet-dogs, validation: 0, image_size: 64}
scenario: {tasks: 12}
method:
  name: esgr
  backbone: resnet10
  latent: 64
  dropout: 0
  train: {epochs: 60, optimizer: sgd, lr: 0.2, schedule: steps, milestones: [20, 30, 40, 50], decay: 0.2, weight_decay: 1e-5}
  balance: none
  exemplars: 2400
  selection: confident
  real_share: 0
  generator: {kind: conditional, width: 64, iterations: 20000, critic_steps: 5, lr: 2e-4, momentum: 0, average: 0}
