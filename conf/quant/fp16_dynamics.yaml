# Keeps the rows that set Mamba's decay as floats.
defaults: [int6_int8embed, _self_]
rules:
  dynamics: {tensors: "*", rows: dynamics, bits: 16, optional: true}
