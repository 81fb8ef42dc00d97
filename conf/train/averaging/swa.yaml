# The mean of snapshots from the end of the run, in place of the EMA.
_target_: pgolf.training.averaging.SWA
below: 0.4  # once the rate is under this
every: 50   # steps
