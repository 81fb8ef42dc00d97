_target_: pgolf.quant.calibration.Calibration
source: train     # random training windows; self is text that the model writes
sequences: ${tuned:128}
window: ${least:${train.window},${model.segment}}
temperature: 0.8  # of self-generated text
