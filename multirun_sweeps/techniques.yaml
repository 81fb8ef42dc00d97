# One arm for each technique. The control is none, and that of loop_untied is loop.
hydra:
  mode: MULTIRUN
  sweep:
    subdir: ${hydra.job.num}_${hydra:runtime.choices.technique}
  sweeper:
    params:
      technique: >-
        none,bigram_hash,value_embeddings,swiglu,factorised_embedding,ternary,short_window,loop,loop_untied,
        swa,decay_schedule,cautious_decay,normuon,shuffled_loader,coprime_loader,length_schedule,batch_ramp
