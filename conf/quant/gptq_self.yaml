# GPTQ on self-generated text, with the embedding rounded to nearest.
defaults: [rtn_int6_int8embed, {calibration: self}, _self_]
rounding: gptq
embedding_hessian: false
