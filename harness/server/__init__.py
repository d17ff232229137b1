"""The OpenAI API over a loaded Model. It only translates: the library does the work."""
