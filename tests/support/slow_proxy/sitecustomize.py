"""Delays Serve's HTTP proxy as a busy host would, when this folder is on the PYTHONPATH."""

import sys
import time

_DELAY_S = 17  # by default, Serve checks three times, for 5 s each


def _delay_listening(event, arguments):
    if event != "socket.bind" or "ray.serve._private.proxy" not in sys.modules:
        return
    if sys._getframe(1).f_code.co_name == "start_asgi_http_server":
        print("The proxy is slow to start.", flush=True)
        time.sleep(_DELAY_S)


sys.addaudithook(_delay_listening)
