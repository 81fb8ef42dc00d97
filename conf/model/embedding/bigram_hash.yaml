_target_: pgolf.model.embeddings.BigramHash
rows: 3072
rank: 112    # the table's width
scale: 0.05  # its initial value
