"""Child processes: the RPC protocol and the decoder pool."""
