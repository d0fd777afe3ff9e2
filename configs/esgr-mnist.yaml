# ESGR on MNIST in 5 tasks
data: {source: mnist}
method:
  name: esgr
  widths: [16, 32]
  per_class: 2000
