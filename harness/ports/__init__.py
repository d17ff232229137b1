"""Running and checking ports of llama2.c."""
