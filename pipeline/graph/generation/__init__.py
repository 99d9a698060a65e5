"""Rewrites the graphs of generative models for a fixed-size cache, and adds the choice of the next token."""
