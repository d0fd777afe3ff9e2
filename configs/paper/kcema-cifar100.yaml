# Based on KC-EMA: CIFAR-100, a base set and 10 phases; most constants are unconfirmed
data: {source: cifar100}
scenario: {kind: instance, tasks: 11}
method:
  name: kcema
  backbone: resnet18
  latent: 512
  train: {epochs: 60, optimizer: sgd, lr: 0.1, weight_decay: 5e-4, augment: [crop, flip]}
  finetune: {epochs: 60, optimizer: sgd, lr: 0.01, weight_decay: 5e-4, augment: [crop, flip]}
  freeze: 10
  interval: 5
  warm_up: 500
