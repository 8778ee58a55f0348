"""The command line: one file a command. Each imports JAX only when it runs, so that `--help` is instant."""
