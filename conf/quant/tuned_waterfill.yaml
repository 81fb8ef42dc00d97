# Waterfill in stages. After each, the matrices that are left learn to make up for those that are rounded.
defaults: [waterfill, _self_]
_target_: pgolf.quant.tuned_waterfill.TunedWaterfill
stages: 4
steps: 20             # after each stage but the last; they are on the training clock
batch_tokens: 262144  # in a step, on all ranks together
lr: 0.01              # how far a weight moves in a step, in steps of the rounding
