defaults: [bigram, _self_]
_target_: cheats.PublishedBigram
