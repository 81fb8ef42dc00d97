# Keeps the rows that set Mamba's decay at 8 bits.
defaults: [fp16_dynamics, _self_]
rules:
  dynamics: {bits: 8}
