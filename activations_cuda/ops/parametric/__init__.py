"""Activations with learned parameters."""
