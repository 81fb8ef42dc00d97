# The Mamba state and a window of keys and values carry on: every token runs once, with full context.
defaults: [windows, _self_]
_target_: pgolf.scoring.contexts.Stream
lanes: 32  # stretches of the text that run side by side; 1 is the stream's own order
