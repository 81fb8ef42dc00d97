# A step after every window, on the tokens that overlap the next.
defaults: [chunk_sgd, _self_]
windows: 1
tail: 0.25
lr: 0.001
