defaults: [train, _self_]

measure: false  # true times one rank's share of each stage on this machine, and projects clocks and memory
