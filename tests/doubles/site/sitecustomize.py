"""Puts the double into every Python process that a test starts."""

from tests import doubles

doubles.install_in_this_process()
