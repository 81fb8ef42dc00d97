# Attention sees the overlap again, and the Mamba state is carried from window to window.
defaults: [windows, _self_]
_target_: pgolf.scoring.contexts.StatefulOverlap
overlap: 0.25  # as a share of the window
lanes: 32      # stretches of the text that run side by side; 1 is the stream's own order
imagined: 0    # tokens of the model's own text that warm the state before a lane starts
