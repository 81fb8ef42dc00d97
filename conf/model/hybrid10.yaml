# Deeper and narrower inside: one of the hybrid's published negative results.
defaults: [hybrid7, _self_]
layers: MMMAMMMAMM
skips: 3
mixers:
  M: {expand: 1.5}
