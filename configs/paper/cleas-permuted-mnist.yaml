# CLEAS as published: permuted MNIST in 10 tasks
data: {source: mnist, validation: 0}
scenario: {kind: permuted, tasks: 10}
method:
  name: cleas
  candidates: 200
  rollouts: 1  # one update for each candidate; raise it to use more than one worker
  holdout: 0.0833
  first_steps: 9000
  steps: 2000
  final_steps: 0
  lr: 1e-3
  schedule: constant
  weight_decay: 1e-4
