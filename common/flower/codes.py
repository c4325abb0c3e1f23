"""The codes for why a message was answered with an error."""

from flwr.common.constant import ErrorCode

UNKNOWN = ErrorCode.UNKNOWN
CLIENT_RAISED = ErrorCode.CLIENT_APP_RAISED_EXCEPTION
UNDELIVERED = ErrorCode.MESSAGE_UNAVAILABLE
NODE_GONE = ErrorCode.NODE_UNAVAILABLE
REFUSED = 100  # Ours: the client does not do as it is asked, for a reason that the user can mend.
