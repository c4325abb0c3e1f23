"""Batches, devices and seeds."""
