"""What travels between the server and the clients: records, the wire format, the roster, and the real sites' reports
and status.

May import: common.errors, common.privacy, common.storage, common.version.
"""
