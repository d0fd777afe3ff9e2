# EvoCL on the MLP that all compared methods share
data: {source: mnist}
method:
  name: evocl
  backbone: mlp
  widths: [512]
  latent: 64
