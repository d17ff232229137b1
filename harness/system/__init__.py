"""What the operating system provides. Every difference between systems is in this package."""
