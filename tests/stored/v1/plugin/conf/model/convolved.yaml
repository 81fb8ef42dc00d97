defaults:
  - demo
  - /mixer@mixers.C: short_conv
  - _self_
layers: CAC
