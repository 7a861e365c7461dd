"""Network addresses that several folders share."""

LOOPBACK = "127.0.0.1"
