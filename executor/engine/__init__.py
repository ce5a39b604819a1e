"""An engine puts a model, a back end and the loop together for a host."""
