"""The built-in backends. Installed as ``harness_backends``."""
