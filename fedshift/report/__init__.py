"""Tables and an HTML page from run folders."""
