"""Several processes in lockstep, started by `torchrun`."""
