# The matrices' decay falls to half over the last 30% of the run.
_target_: pgolf.training.curves.Piecewise
points: [[0.7, 1], [1, 0.5]]  # a share of the run, and the multiplier there
