"""Runs graphs on the CPU, and makes inputs for them."""
