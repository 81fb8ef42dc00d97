defaults: [fineweb, _self_]
repository: romeerp/parameter-golf-caseops-v1
variant: sp8192_lossless_caps_caseops_v1_reserved
val_targets: 47850000
caseops: true
