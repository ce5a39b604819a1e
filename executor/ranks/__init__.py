"""Several processes, started by `torchrun`, run in lockstep."""
