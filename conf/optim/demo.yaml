# For runs of a few hundred steps.
defaults: [hybrid7, _self_]
momentum: 0.95
momentum_steps: 100
