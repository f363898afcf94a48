"""Keeping the replicas together: when (controller), how (rules) and over what (transports)."""
