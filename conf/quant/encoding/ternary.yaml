# Five codes a byte, and a float16 scale for each group.
_target_: pgolf.quant.ternary.TernaryEncoding
group: 128  # weights of a row that share a scale, as in model.ternary
