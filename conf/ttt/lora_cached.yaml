# Keeps keys and values, so that each token runs once. They are those of the adapters as they were then.
defaults: [lora_phased, _self_]
keep_keys: true
