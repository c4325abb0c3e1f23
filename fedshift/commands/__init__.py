"""The subcommands. Each imports what it needs only when it runs."""
