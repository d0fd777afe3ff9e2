# iCaRL as in ESGR's supplement: CIFAR-100 in 10 tasks
data: {source: cifar100, validation: 0}
scenario: {tasks: 10}
method:
  name: icarl
  backbone: lenet
  latent: 1024
  dropout: 0.5
  train:
    {epochs: 70, optimizer: sgd, lr: 0.2, schedule: steps, milestones: [49, 63], decay: 0.2, weight_decay: 2e-5,
     augment: [crop, flip]}
