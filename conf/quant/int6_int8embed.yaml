# The Mamba-3 hybrid's submitted recipe. The budget leaves room for the code.
defaults: [gptq_self, _self_]
embedding_hessian: true
max_bytes: ${tuned:15900000}
