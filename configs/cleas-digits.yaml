# CLEAS on the bundled digits, 3 permuted tasks, offline
data: {source: digits}
scenario: {kind: permuted, tasks: 3}
method:
  name: cleas
  widths: [64, 32]
  new: 20
  candidates: 32
  steps: 100
  first_steps: 500
  final_steps: 500
