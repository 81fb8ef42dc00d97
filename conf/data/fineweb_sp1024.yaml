defaults: [fineweb, _self_]
val_targets: 62020000
