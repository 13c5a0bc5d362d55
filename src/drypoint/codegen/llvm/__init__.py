"""Write LLVM text: functions, vectors, and the arithmetic of single elements."""
