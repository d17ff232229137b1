"""Checks an OpenAI-compatible server against the files of the model that it should run."""
