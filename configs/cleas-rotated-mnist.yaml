# CLEAS on rotated MNIST in 10 tasks
data: {source: mnist}
scenario: {kind: rotated, tasks: 10}
method: {name: cleas}
