"""The `trtforge` command."""
