"""Methods for sites that train together from the start."""
