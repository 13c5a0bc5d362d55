"""Record backward passes: those made inside the call, and those of results that need gradients."""
