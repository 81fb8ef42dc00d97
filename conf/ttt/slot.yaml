# For each window, an offset on the head's input, fitted on the overlap. It needs eval=sliding or stateful_overlap.
_target_: pgolf.ttt.slot.Slot
steps: 4
lr: 0.003
