# DGR as in ESGR's supplement: CIFAR-100 in 10 tasks
data: {source: cifar100, validation: 0}
scenario: {tasks: 10}
method:
  name: dgr
  backbone: lenet
  latent: 1024
  dropout: 0.5
  train:
    {epochs: 70, optimizer: sgd, lr: 0.02, schedule: steps, milestones: [49, 63], decay: 0.2, weight_decay: 1e-5,
     augment: []}
  real_weight: 0.8
  replay: each
  generator: {kind: conv, width: 128, iterations: 20000, critic_steps: 5, lr: 1e-4, anneal: false, average: 0}
