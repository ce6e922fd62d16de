"""Checks that Serve's HTTP proxy is safe to expose, whoever started it."""

import logging
import os

from cluster.settings import is_loopback
from deployments.local_ray import PROXY_CALLBACK_VARIABLE, PROXY_ENV_VARS, find_serve_address
from deployments.serve.config import ServeConfig
from engine.core.errors import HeadraceError

logger = logging.getLogger(__name__)


def check_exposure(config: ServeConfig) -> None:
    """Raises if other machines could reach the proxy, and it lacks an API key or Headrace's limits.

    Call this from an ingress's constructor. Only there is it known whether the node supplies a key.
    """
    address = find_serve_address()
    assert address is not None, "an ingress runs under Serve"
    host, _ = address
    config.refuse_open_server(host)
    _check_proxy_limits(host)


def _check_proxy_limits(host: str) -> None:
    # This process inherits the same variables as a proxy, from its node and Serve's controller.
    callback = os.environ.get(PROXY_CALLBACK_VARIABLE)
    our_callback = PROXY_ENV_VARS[PROXY_CALLBACK_VARIABLE]
    if callback == our_callback:
        return
    if callback:
        logger.warning(
            "Serve's HTTP proxy has Headrace's limits only if %s calls %s.", callback, our_callback
        )
        return

    problem = (
        f"Serve's HTTP proxy on {host} has no limits on headers and connections. "
        f"Start Ray's nodes with {PROXY_CALLBACK_VARIABLE}={our_callback}."
    )
    if not is_loopback(host):
        raise HeadraceError(problem)
    logger.warning(problem)
