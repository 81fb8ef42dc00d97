defaults: [/ttt/variants/lr_0.01@_here_, _self_]
windows: ${share:${oc.select:chunk_windows,32},0.25}
