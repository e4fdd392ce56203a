"""The whole of `params.yaml`. A stage never reads it, and gets its own settings instead."""
