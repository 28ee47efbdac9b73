"""The C API: `library` builds the shim, whose calls reach the runtime through `bridge`."""
