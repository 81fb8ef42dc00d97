# The arms of sweep=ttt15 build on this one. The sweep sets chunk_windows.
defaults: [/ttt/chunk_sgd@_here_, _self_]
windows: ${oc.select:chunk_windows,32}
