"""Events in, findings out: for a terminal, as JSON, as a page and as a trace."""
