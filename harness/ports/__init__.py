"""Running and checking programs that have llama2.c's command line."""
