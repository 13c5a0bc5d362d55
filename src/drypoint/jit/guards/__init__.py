"""The guard machine: guards become a table, which one native function walks at each call."""
