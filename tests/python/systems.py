"""Marks for tests that cannot run everywhere."""

import sys

import pytest

linux_only = pytest.mark.skipif(
    sys.platform != "linux", reason="it needs Linux's /proc, limits or LD_PRELOAD"
)
