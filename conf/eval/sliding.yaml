# Windows advanced by a stride. Each scores only its new targets.
defaults: [windows, _self_]
_target_: pgolf.scoring.contexts.Sliding
stride: ${share:${.window},0.0625}  # in tokens
