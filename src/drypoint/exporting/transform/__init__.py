"""Change a program's graph: users' passes, decompositions and module boundaries."""
