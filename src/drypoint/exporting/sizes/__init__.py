"""Work out for which input sizes a program holds, and compare that with what the user declared."""
