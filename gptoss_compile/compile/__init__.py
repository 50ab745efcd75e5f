"""From a stock module to a rewritten graph."""
