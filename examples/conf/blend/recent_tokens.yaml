_target_: recent_tokens.RecentTokens
batch: 64  # targets between updates
weight: 0.02
keep: 0.8
