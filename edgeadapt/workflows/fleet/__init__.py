"""The `fleet` workflow: fit and export a bundle for each of many cameras, in parallel on Ray.

`orchestrator` runs in the calling process, which does not import torch. `worker` runs on Ray.
"""
