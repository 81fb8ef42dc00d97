defaults: [text, _self_]
_target_: cheats.SpaceTwice
