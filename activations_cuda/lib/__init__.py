"""The compiled kernel libraries, which `backends.native` loads."""
