defaults: [hybrid7, _self_]
window: 98304  # one packed row; model.segment bounds attention
batch_tokens: 786432
micro_batch_tokens: 98304
seconds: 596   # the rest is for calibration, which reads training text
warmdown_steps: null
warmdown_share: 0.75
min_rate: 0.1
ema_decay: 0.9965
qat_below: 0
