"""Scores: counts that add up across sites, and the figures that follow from them."""
