"""Running a model in its own library, which shares no processing with trtforge."""
