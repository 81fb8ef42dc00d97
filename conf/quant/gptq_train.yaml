# GPTQ on training text.
defaults: [rtn_int6_int8embed, {calibration: train}, _self_]
rounding: gptq
