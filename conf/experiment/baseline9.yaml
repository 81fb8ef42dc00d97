# @package _global_
# The challenge's starter, for FineWeb.
defaults:
  - override /data: fineweb_sp1024
  - override /model: baseline9
  - override /optim: baseline9
  - override /train: baseline9
  - override /quant: rtn_int8
  - override /eval: windows
  - override /ttt: none
  - _self_
tuned:  # read only by the choices that have these keys, so that any other can be swapped in
  quant:
    max_bytes: 15900000  # leaves room for the code
