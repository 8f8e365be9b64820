"""A run as a web page, in a file or served live, and as a summary in a notebook."""
