"""Activations of one tensor."""
