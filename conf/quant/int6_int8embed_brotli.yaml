# The submitted recipe under Brotli.
defaults: [int6_int8embed, _self_]
coder: brotli
