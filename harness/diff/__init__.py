"""Finding the first wrong step in a dump of another program's forward pass, and its cause."""
