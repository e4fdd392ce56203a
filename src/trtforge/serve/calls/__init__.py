"""`trtforge.apply`: a PyTorch program with engines in place of its modules."""
