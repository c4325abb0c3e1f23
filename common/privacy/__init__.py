"""Secure aggregation and differential privacy: what the server and the sites share of them."""
