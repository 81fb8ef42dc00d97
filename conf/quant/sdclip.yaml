# Clips at a multiple of each row's standard deviation.
defaults: [gptq_train, _self_]
clip: sdclip
scale_floor: false
rules:
  embedding: {sigmas: 20}
