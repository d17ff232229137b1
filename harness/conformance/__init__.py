"""Golden cases that every backend must reproduce."""
