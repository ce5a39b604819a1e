"""The runner carries out plans on tensors, in the same way on every back end."""
