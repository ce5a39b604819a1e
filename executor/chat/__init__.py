"""A conversation becomes a prompt and a grammar, and the reply comes apart into reasoning, text and calls."""
