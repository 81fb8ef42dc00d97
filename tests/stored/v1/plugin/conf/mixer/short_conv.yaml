_target_: short_conv.ShortConv
taps: 4
