"""Loading and running bundles. Nothing here imports the compiler, and only the `torch` engine imports torch."""
