"""Carries plans out on tensors."""
