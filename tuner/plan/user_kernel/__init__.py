"""Plans a sweep over a user's own kernel, a compiler's dump or a `dataflow` graph."""
