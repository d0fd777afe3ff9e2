# ESGR as published: CIFAR-100, 10 classes a task
data: {source: cifar100, validation: 0}
scenario: {tasks: 10}
method:
  name: esgr
  backbone: lenet
  latent: 1024
  dropout: 0.5
  train:
    {epochs: 70, optimizer: sgd, lr: 0.01, schedule: steps, milestones: [49, 63], decay: 0.2, weight_decay: 1e-5,
     augment: []}
  balance: none
  selection: confident
  real_share: 0
  generator: {kind: conv, width: 128, iterations: 10000, critic_steps: 5, lr: 1e-3, anneal: false, average: 0}
