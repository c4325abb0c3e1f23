"""Where simulated clients run: in this process, in worker processes, or on Ray.

May import: common, datasets, server_app, client_app, launch.environment, launch.execute.
"""
