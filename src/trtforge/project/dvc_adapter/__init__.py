"""All that trtforge knows of DVC's internals: its Python API, dvc.lock and its caches.

Other modules use DVC only as a user does, through `dvc.yaml` and its commands.
"""
