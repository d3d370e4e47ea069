"""Python runs this first in each process that the tests start. It keeps the libraries to loopback."""

import sys


def _refuse_other_hosts(event, arguments):
    if event == "socket.getaddrinfo":
        host = arguments[0]
    elif event in ("socket.connect", "socket.sendto") and isinstance(arguments[1], tuple):
        host = arguments[1][0]
    else:
        return
    if host not in (None, "localhost", "127.0.0.1", "::1"):
        raise PermissionError(f"the tests keep to loopback, and something asked for {host}")


sys.addaudithook(_refuse_other_hosts)
