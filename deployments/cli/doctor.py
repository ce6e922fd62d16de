"""`headrace doctor`"""

import json
from dataclasses import asdict
from typing import Annotated

from typer import Argument, BadParameter, Option

from deployments.cli import options
from deployments.cli.tables import console

_WINDOW_S = 10


def doctor(
    url: Annotated[
        str | None, Argument(help="A running deployment. Leave it out to check this host.")
    ] = None,
    seconds: Annotated[
        float | None, Option(min=1, max=3600, help=f"How long to watch the deployment. Default: {_WINDOW_S}.")
    ] = None,
    api_key: options.ClientKey = None,
    as_json: options.AsJson = False,
) -> None:
    """Say what limits a deployment under its present load, or check this host."""
    if url is None:
        if seconds is not None:
            raise BadParameter("needs a URL to watch", param_hint="--seconds")
        from deployments.doctor.host import check_host

        findings, lead = list(check_host()), ""
    else:
        from deployments.doctor.deployment import diagnose
        from deployments.doctor.readings import watch

        findings, lead = (
            diagnose(watch(options.http_url(url, "URL"), seconds or _WINDOW_S, api_key)),
            "limit is ",
        )
    if as_json:
        print(json.dumps([asdict(finding) for finding in findings], indent=2))
        return
    for finding in findings:
        console.print(f"{finding.subject}: {lead}{finding.verdict}", style="bold")
        for line in finding.evidence:
            console.print(f"  - {line}", soft_wrap=True)
        if finding.advice:
            console.print(f"  {finding.advice}", style="yellow", soft_wrap=True)
