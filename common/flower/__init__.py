"""All use of Flower's and Ray's internals, which may change with any minor version. Each use has a contract test."""
