"""A state machine is rows with guards over facts. Nothing here knows the shipped table."""
