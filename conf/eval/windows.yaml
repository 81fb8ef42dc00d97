# Consecutive, disjoint windows.
_target_: pgolf.scoring.contexts.Windows
window: ${train.window}
temperature: 1.0  # divides the capped logits
max_docs: null    # score only the first documents, labelled as partial
batch: null       # windows run at once; null suits the device
