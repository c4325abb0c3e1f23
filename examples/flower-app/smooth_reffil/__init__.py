"""A Flower app that runs a variant of RefFiL on fedshift."""
