"""`trtforge.optimize`: the pipeline in one call."""
