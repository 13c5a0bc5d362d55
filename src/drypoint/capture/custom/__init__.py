"""Record what users add to torch: custom operators, marked functions and collectives."""
