"""The subcommands that have subcommands of their own. Each imports what it needs only when it runs."""
