"""What the Triton kernels of ops/ share. docs/triton.md has the design."""
