defaults: [/ttt/variants/lr_0.01@_here_, _self_]
epochs: 2
