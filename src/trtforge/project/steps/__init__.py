"""One module per pipeline stage, each with a `run` that turns input folders into an output."""
