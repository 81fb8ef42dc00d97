"""The commands besides train, quantize, eval and import, which are the pipeline."""
