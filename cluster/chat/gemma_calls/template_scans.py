"""Makes Gemma 4's chat templates render in linear time.

For each message, they look for a neighbour by scanning all the others. The scan sets a flag
once it has its answer, and then does nothing more, but it runs on to the end.
"""

import re

_END_OF_SCAN = re.compile(r"\{%- set (?:ns_tool_scan\.stopped|next_nt\.found|prev_nt\.found) = true -%\}")


def end_scans_early(template: str) -> str:
    """Returns a template that renders the same text. Any other model's template is unchanged."""
    return _END_OF_SCAN.sub(r"\g<0>{%- break -%}", template)
