"""Measure the figures that the docs give."""
