"""A user's elementwise function as an activation, alone or in a fusion."""
