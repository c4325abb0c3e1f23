"""Real sites on separate machines: keys and bundles, the server's and a site's processes, and submitting a run."""
