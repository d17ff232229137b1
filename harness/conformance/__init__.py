"""The cases that every backend must pass, for ``harness check`` and for a plugin's own tests."""

from harness.conformance.suite import check_backend, check_training, make_test

__all__ = ["check_backend", "check_training", "make_test"]
