_target_: token_after_next.TokenAfterNext
weight: 0.3
