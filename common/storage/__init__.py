"""The versions of stored files, and the migrations between them."""
