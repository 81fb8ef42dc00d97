defaults: [hybrid7, _self_]
matrix_lr: 0.04
scalar_lr: 0.04
weight_decay: 0
momentum: 0.95
equalise_rows: false
