"""Code that uses Flower's internals, which may change with any minor version of Flower."""
