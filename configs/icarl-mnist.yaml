# iCaRL on MNIST in 5 tasks
data: {source: mnist}
method:
  name: icarl
  widths: [16, 32]
  per_class: 2000
