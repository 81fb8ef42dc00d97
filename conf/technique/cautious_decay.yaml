# @package _global_
# A weight decays only where its update also shrinks it.
optim:
  cautious: true
