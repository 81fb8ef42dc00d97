# The submitted recipe with 5-bit MLPs.
defaults: [int6_int8embed, _self_]
rules:
  mlp: {tensors: "*.mlp.*", bits: 5}
