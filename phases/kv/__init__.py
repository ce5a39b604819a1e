"""The KV pool's pages are accounted for here. Their contents belong to the executor."""
