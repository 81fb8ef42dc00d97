defaults: [/ttt/variants/lr_0.01@_here_, _self_]
optimizer: adamw
lr: 1.0e-4
