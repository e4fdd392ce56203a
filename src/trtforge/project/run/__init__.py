"""`trtforge run`: the declared pipeline on every core and GPU, of one machine or of several."""
