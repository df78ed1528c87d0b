"""Runs a model without its weights, to see which elements it mixes. It knows no model by name."""
