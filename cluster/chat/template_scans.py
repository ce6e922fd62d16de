"""Makes the published chat templates of Gemma 4 and gpt-oss render in linear time.

For each message, they scan all the others, so the longest chat that Headrace accepts would
take a minute. A template is rewritten only if its SHA-256 is listed here, and the tests
compare each of those with its original. Any other template renders as it is.
"""

import re
from hashlib import sha256

_GEMMA4_DIGESTS = {
    # The revisions of E2B and E4B, oldest first.
    "781d10940fbc44be40064b5d43a056fc486c84ceaa55538226368b57314132bf",
    "33204f1acb5bd0002713e16a593847f24ceeafe711ed88bda2a352dc996a3373",
    "2f1b4d75d067bae3fe44e676721c7f077d243bc007156cb9c2f8b5836613d082",
    "0a2c8073c878ab1da004bee933a998606537bbb62016310352c7285c3f01c5b5",
    # Those of the larger models.
    "85a08664d16d8f3be4416c92427b3ac10df1024ac566cc0b4bc3bab409393f98",
    "94899c0f917d93f6fe81c95744d1e8ddab2d21d39228d2e4aec1fb2a25bff413",
    "36e3a42e5cf14cd0020e72d92e1fdd9970f59b82170e421f0cbe1bb42bead3f0",
    "ae53464bf3be25802b3a5b37def7fd89667067d7577049b3b2d74c4d8de4c6d4",
}
_GPT_OSS_DIGEST = "a4c9919cbbd4acdd51ccffe22da049264b1b73e59055fa58811a99efbd7c8146"

# Each of Gemma's scans sets a flag once it has its answer, and then does nothing more.
_END_OF_SCAN = re.compile(r"\{%- set (?:ns_tool_scan\.stopped|next_nt\.found|prev_nt\.found) = true -%\}")

# For each call, gpt-oss's template asks whether an answer follows. Only the last answer matters.
_MESSAGE_LOOP = "{%- for message in loop_messages -%}"
_LATER_MESSAGES = "loop_messages[loop.index:]"
_FIND_LAST_ANSWER = """{%- set last_answer = namespace(index=-1) %}
{%- for each in loop_messages %}
    {%- if each.role == "assistant" and "tool_calls" not in each %}
        {%- set last_answer.index = loop.index0 %}
    {%- endif %}
{%- endfor %}"""
_LAST_ANSWER_IF_LATER = "([loop_messages[last_answer.index]] if last_answer.index > loop.index0 else [])"


def shorten_scans(template: str) -> str:
    """Returns a template that renders the same text."""
    digest = sha256(template.encode(errors="replace")).hexdigest()
    if digest in _GEMMA4_DIGESTS:
        return _END_OF_SCAN.sub(r"\g<0>{%- break -%}", template)
    if digest == _GPT_OSS_DIGEST:
        template = template.replace(_MESSAGE_LOOP, _FIND_LAST_ANSWER + _MESSAGE_LOOP)
        return template.replace(_LATER_MESSAGES, _LAST_ANSWER_IF_LATER)
    return template
