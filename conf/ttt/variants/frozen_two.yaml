defaults: [/ttt/variants/lr_0.01@_here_, _self_]
frozen_layers: 2
