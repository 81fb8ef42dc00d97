"""One scorer. `eval` decides the context of each target, and `ttt` how the model adapts after scoring it."""
