# Consecutive, disjoint windows.
_target_: pgolf.scoring.contexts.Windows
window: ${train.window}
temperature: 1.0  # divides the capped logits
max_docs: null    # score only the first documents, labelled as partial
batch: null       # windows run at once; null suits the device
span: null        # in a model that has segments, cut documents every so many tokens, in place of model.segment
