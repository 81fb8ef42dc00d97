# Every context, at two temperatures.
hydra:
  mode: MULTIRUN
  sweeper:
    params:
      eval: windows,sliding,stateful_overlap,stream
      eval.temperature: 1.0,0.9
