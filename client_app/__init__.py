"""The Flower ClientApp: the data and state of a site, and dispatch to the client half of a method."""
