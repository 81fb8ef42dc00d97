# @package model
# Ternary weights as their record trained them. Pack them with quant=ternary.
ternary: 128
sub_norm: true
init: normal
