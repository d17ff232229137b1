"""What the operating system provides: cores, memory, processes and locks."""
