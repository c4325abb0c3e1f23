"""Methods by which labelled sources help an unlabelled target."""
