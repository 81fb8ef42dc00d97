# Adapters for each document, and a phase of SGD on all weights.
_target_: pgolf.scoring.lora.PhasedLora
documents: 64     # in a batch, longest first
chunk: 48         # targets between steps
context: 2048
keep_keys: false  # false reruns the whole context for every chunk
rank: 96
alpha: 144
lr: 1.0e-4        # with 0, and phases 0, this is the same context without adapters
beta2: 0.999
weight_decay: 1.0
phases: 1
prefix: 2000      # documents scored before the last phase
global_lr: 0.001
global_block: 32768
