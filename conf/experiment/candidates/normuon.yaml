# @package _global_
# NorMuon in place of equalised rows. At full size it gained 4.0 mBPB, on an earlier model that had neither.
defaults: [/experiment/flagship, _self_]
optim:
  equalise_rows: false
  normuon_beta: 0.9
