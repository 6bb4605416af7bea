"""Downloads public models for the tests that need real weights."""

import pytest


def load(kind, name, **options):
    """Skips the test if the model is neither cached nor within reach."""
    try:
        return kind.from_pretrained(name, **options)
    except OSError as error:
        pytest.skip(f"{name} cannot be downloaded: {error}")
