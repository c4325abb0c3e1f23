"""Starting a run on this machine, and showing its progress."""
