defaults: [/ttt/variants/lr_0.01@_here_, _self_]
lr: 0.02
schedule: cosine
warmup: 0.1
