"""What the graph proves: links, conjugate rules and blocks."""
