# Thirteen recipes on one checkpoint. They share its float score and their calibrations.
hydra:
  mode: MULTIRUN
  sweep:
    subdir: ${hydra.job.num}_${hydra:runtime.choices.quant}
  sweeper:
    params:
      quant: >-
        rtn_int6,rtn_int6_int8embed,gptq_self,int6_int8embed,gptq_train,sdclip,
        fp16_dynamics,int8_dynamics,int6_int8embed_brotli,int5_mlp,int6_int7embed_lqer,rtn_int8,waterfill
