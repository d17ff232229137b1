"""The catalogue of known models. Installed as ``harness_models``."""
