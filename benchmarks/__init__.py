"""Side-by-side timing of Drypoint and its peers. Run `make bench`."""
