"""A student's divergence from its teacher."""
