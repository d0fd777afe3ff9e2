# CLEAS as published: CIFAR-100 in 10 tasks; method.grow_kernels=true makes it CLEAS-C
data: {source: cifar100, validation: 0}
scenario: {kind: task, tasks: 10}
method:
  name: cleas
  widths: [16, 16, 16]
  kernels: [3, 3, 4]
  head: [120, 84]
  new: 10
  alpha: 1e-3
  candidates: 200
  rollouts: 1  # one update for each candidate; raise it to use more than one worker
  controller: {hidden: 64}
  holdout: 0.2
  first_steps: 2000
  steps: 200
  final_steps: 0
  lr: 1e-3
  schedule: constant
  weight_decay: 0
