"""An activation times a second tensor, or before a linear layer."""
