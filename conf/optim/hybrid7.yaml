defaults:  # each is a component, chosen as in optim/matrix=adamw
  - _self_
  - matrix: null
  - embedding: null
  - scalar: null
  - decay_schedule: null
_target_: pgolf.training.optimizers.MuonAdam
matrix_lr: 0.025      # Muon
embedding_lr: 0.05    # AdamW
scalar_lr: 0.02       # AdamW
weight_decay: 0.04    # Muon's
embedding_decay: 0
scalar_decay: 0
clip: null            # the joint norm of all gradients
momentum_start: 0.85
momentum: 0.99
momentum_steps: 500   # over which it rises from one to the other
equalise_rows: true   # MuonEq-R
newton_schulz:        # a, b and c for each step
  - [3.4445, -4.7750, 2.0315]
  - [3.4445, -4.7750, 2.0315]
  - [3.4445, -4.7750, 2.0315]
  - [3.4445, -4.7750, 2.0315]
  - [3.4445, -4.7750, 2.0315]
adam_betas: [0.9, 0.95]
adam_eps: 1.0e-8
normuon_beta: null    # 0.9 makes Muon NorMuon
cautious: false       # decay a weight only where its update also shrinks it
decay_schedule: null  # multiplies weight_decay
matrix: null          # a torch.optim.Optimizer in place of Muon
embedding: null       # or of AdamW
scalar: null
