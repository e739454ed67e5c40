"""Checks that are too long for the test suite, or need outside data: the code of scripts/soak and scripts/check."""
