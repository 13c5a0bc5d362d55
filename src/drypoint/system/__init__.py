"""Private. What is asked of the operating system: processors, memory, C libraries, threads, forks and signals."""
