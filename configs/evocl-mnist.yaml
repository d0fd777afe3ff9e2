# EvoCL on MNIST in 5 tasks
data: {source: mnist}
method: {name: evocl}
