"""What the server and the clients share. Errors, names and text lie at the top.

May import: nothing else of ours.
"""
