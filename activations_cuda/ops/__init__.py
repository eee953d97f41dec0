"""One package for each family of operations. docs/architecture.md describes their files."""
