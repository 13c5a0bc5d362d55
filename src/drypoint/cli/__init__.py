"""Private. The `drypoint` command."""
