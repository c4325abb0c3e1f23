"""Where simulated clients run: in this process, in worker processes, or on Ray.

May import: common, server_app, client_app, launch.environment, launch.execute.
"""
