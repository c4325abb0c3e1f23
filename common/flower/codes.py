"""Flower's codes for why a message was answered with an error."""

from flwr.common.constant import ErrorCode

UNKNOWN = ErrorCode.UNKNOWN
CLIENT_RAISED = ErrorCode.CLIENT_APP_RAISED_EXCEPTION
UNDELIVERED = ErrorCode.MESSAGE_UNAVAILABLE
NODE_GONE = ErrorCode.NODE_UNAVAILABLE
