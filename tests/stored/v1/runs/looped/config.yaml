out: /tmp/v1/runs/looped
seed: 1337
nproc: 1
device: cpu
precision: auto
scan: auto
attention: auto
compile: auto
cache: /tmp/v1/cache/pgolf
data:
  _target_: pgolf.data.sources.Shards
  train: shards/datasets/fineweb10B_sp320_lossless_caps_caseops_v1_reserved/fineweb_train_*.bin
  val: shards/datasets/fineweb10B_sp320_lossless_caps_caseops_v1_reserved/fineweb_val_*.bin
  tokenizer: shards/tokenizers/fineweb_320_bpe_lossless_caps_caseops_v1_reserved.model
  caseops: true
model:
  mixers:
    M:
      _target_: pgolf.model.mamba.Mamba3
      expand: 2
      head_size: 64
      state_size: 64
      groups: 1
      rope_fraction: 0.5
      chunk_size: 64
    A:
      _target_: pgolf.model.attention.Attention
      heads: 2
      kv_heads: 1
      rope_base: 10000
      query_gain: 5.25
      value_silu: false
      rope_channels: 4
      exclude_self: true
      gate_scale: 1.0
  _target_: pgolf.model.architecture.Architecture
  vocab_size: 320
  width: 16
  layers: AAA
  mlp_expand: 1
  mlp_slope: 0.3
  skips: null
  softcap: 30
  embedding_std: 0.005
  init: orthogonal
  bos: 1
  segment: 24
  smear: true
  depth_scale: true
  gated_skips: true
  loop:
  - 1
  - 1
  loop_passes: 3
  lanes_from: 2
optim:
  _target_: pgolf.training.optimizers.MuonAdam
  matrix_lr: 0.026
  embedding_lr: 0.03
  scalar_lr: 0.02
  weight_decay: 0.095
  embedding_decay: 0.085
  scalar_decay: 0.02
  clip: 0.3
  momentum_start: 0.92
  momentum: 0.97
  momentum_steps: 1500
  equalise_rows: true
  newton_schulz:
  - - 8.156554524902461
    - -22.48329292557795
    - 15.878769915207462
  - - 4.042929935166739
    - -2.808917465908714
    - 0.5000178451051316
  - - 3.8916678022926607
    - -2.772484153217685
    - 0.5060648178503393
  - - 3.285753657755655
    - -2.3681294933425376
    - 0.46449024233003106
  - - 2.3465413258596377
    - -1.7097828382687081
    - 0.42323551169305323
  adam_betas:
  - 0.9
  - 0.95
  adam_eps: 1.0e-08
train:
  _target_: pgolf.training.schedule.Schedule
  window: 32
  batch_tokens: 128
  micro_batch_tokens: 4096
  steps: 12
  seconds: null
  warmdown_steps: null
  warmdown_share: 0.5
  min_rate: 0
  loop_from: 0.35
  ema_decay: 0.9
  qat_below: 0.15
  qat_bits: 6
  qat_embedding_bits: 8
  tbptt: false
  log_every: 4
  save_seconds: 120
quant:
  _target_: pgolf.quant.recipe.Recipe
  bits: 6
  clip: sdclip
  sigmas: 13
  scale_floor: false
  rules:
    embedding:
      tensors: embed
      bits: 7
      sigmas: 14
    mlp:
      tensors: '*.mlp.*'
      sigmas: 11.5
  rounding: gptq
  calibration:
    _target_: pgolf.quant.calibration.Calibration
    source: train
    sequences: 4
    window: 24
    temperature: 0.8
  damping: 0.01
  embedding_hessian: true
  lqer:
    _target_: pgolf.quant.corrections.Lqer
    rank: 4
    matrices: 3
  coder: brotli
  max_bytes: null
eval:
  _target_: pgolf.scoring.contexts.Windows
  window: 32
  temperature: 1.0
  max_docs: null
  batch: null
ttt:
  _target_: pgolf.scoring.lora.PhasedLora
  documents: 2
  chunk: 16
  context: 48
  keep_keys: false
  rank: 2
  alpha: 3
  lr: 0.0001
  beta2: 0.999
  weight_decay: 1.0
  phases: 1
  prefix: 2
  global_lr: 0.001
  global_block: 96
blend:
  _target_: pgolf.scoring.blends.tilt.Tilt
  context: 15
  agreement: 0.8
  boost: 2.625
  batch: 1048576
logger: {}
