"""One job on several GPUs and nodes.

The job's own process on the leading node does all but the training. For that, each node's process starts torchrun and
watches its ranks, so exit codes and signals never depend on what torchrun makes of them.
"""
