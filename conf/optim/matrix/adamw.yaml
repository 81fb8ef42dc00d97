# AdamW in place of Muon. Any torch.optim.Optimizer is named in this way.
_target_: torch.optim.AdamW
_partial_: true
lr: 0.002  # without this line it would be optim.matrix_lr
betas: ${..adam_betas}
