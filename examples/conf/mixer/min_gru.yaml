_target_: min_gru.MinGRU
expand: 2
