"""Checks the Serve that an ingress has been deployed on, whoever started it."""

import logging
import os

from cluster.settings import is_loopback
from deployments.local_ray import PROXY, PROXY_CALLBACK, serve_address
from deployments.serve.config import ServeConfig
from engine.core.errors import HeadraceError

logger = logging.getLogger(__name__)


def check_exposure(config: ServeConfig) -> None:
    """Call from an ingress's constructor. Only there is it known whether the node supplies a key."""
    address = serve_address()
    assert address is not None, "an ingress runs under Serve"
    host, _ = address
    config.refuse_open_server(host)
    _check_proxy_limits(host)


def _check_proxy_limits(host: str) -> None:
    """A replica inherits the same variables as a proxy, from its node and from Serve's controller."""
    ours = PROXY[PROXY_CALLBACK]
    callback = os.environ.get(PROXY_CALLBACK)
    if callback == ours:
        return
    if callback:
        logger.warning("Serve's HTTP proxy has Headrace's limits only if %s calls %s.", callback, ours)
        return
    problem = (
        f"Serve's HTTP proxy on {host} has no limits on headers and connections. "
        f"Start Ray's nodes with {PROXY_CALLBACK}={ours}."
    )
    if not is_loopback(host):
        raise HeadraceError(problem)
    logger.warning(problem)
