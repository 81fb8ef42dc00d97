# Windows advanced by a stride. Each scores only its new targets.
defaults: [windows, _self_]
_target_: pgolf.scoring.contexts.Sliding
stride: null  # in tokens; null is a sixteenth of the window
