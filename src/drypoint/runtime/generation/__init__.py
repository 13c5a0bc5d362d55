"""Generate tokens from an archive that `drypoint export --task generate` wrote."""
