"""The subcommands' arguments and output. Each imports its work only when it runs, so that --help answers at once.

May import: common, datasets, strategies, client_app, deploy, experiments, launch, model, report, terminal.
"""
