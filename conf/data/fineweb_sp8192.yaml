defaults: [fineweb, _self_]
repository: kevclark/parameter-golf
variant: sp8192
val_targets: 40540000
