defaults: [train, _self_]
source: self
sequences: ${tuned:32}
