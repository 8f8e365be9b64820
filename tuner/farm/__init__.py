"""The pool of workers, on this machine or on Ray, and the scheduling of jobs on it."""
