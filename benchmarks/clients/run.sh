#!/usr/bin/env bash
# Runs lm-eval, guidellm and LangChain against a server that is serving MODEL in float32.
# Usage: benchmarks/clients/run.sh URL MODEL OUTPUT_FOLDER    Run from the repository root.
# Needs: pip install 'lm-eval[api,hf]' guidellm langchain-openai
set -euo pipefail
usage='usage: benchmarks/clients/run.sh URL MODEL OUTPUT_FOLDER'
url=${1:?$usage} model=${2:?$usage} out=${3:?$usage}
here=benchmarks/clients
export OPENAI_API_KEY=${HEADRACE_API_KEY:-none}
mkdir -p "$out"

evaluate() { lm_eval --tasks mills --include_path "$here" --log_samples --batch_size 4 "$@"; }
evaluate --output_path "$out/headrace" --model local-completions \
  --model_args "model=$model,base_url=$url/v1/completions"
evaluate --output_path "$out/transformers" --model hf --device cpu --model_args "pretrained=$model,dtype=float32"
python - "$out" <<'PYTHON'
import json, pathlib, sys

def answers(name):
    path = max(pathlib.Path(sys.argv[1], name).rglob("samples_mills*.jsonl"))
    return [each for line in path.open() for each in json.loads(line)["filtered_resps"]]

pairs = list(zip(answers("headrace"), answers("transformers"), strict=True))
worst = max(abs(float(ours[0]) - float(theirs[0])) for ours, theirs in pairs)
assert worst < 1e-3 and all(ours[1] == theirs[1] for ours, theirs in pairs), pairs
print(f"lm-eval: {len(pairs)} log-likelihoods differ by at most {worst:.1e}, and agree on what is greedy")
PYTHON

guidellm run --backend "kind=openai_http,target=$url,api_key=$OPENAI_API_KEY" --profile kind=concurrent,streams=4 \
  --data kind=synthetic_text,prompt_tokens=128,output_tokens=32 --constraint kind=max_requests,count=24 \
  --output "kind=json,path=$out/guidellm.json" --disable-progress
python - "$out/guidellm.json" <<'PYTHON'
import json, sys
totals = json.load(open(sys.argv[1]))["benchmarks"][0]["metrics"]["request_totals"]
assert totals["successful"] == 24, totals
print("guidellm:", totals)
PYTHON

python - "$url" "$model" <<'PYTHON'
import sys
from langchain_core.messages import HumanMessage
from langchain_core.tools import tool
from langchain_openai import ChatOpenAI
from pydantic import BaseModel

class Capital(BaseModel):
    """A country's capital."""
    city: str

@tool
def get_weather(city: str) -> str:
    """The weather in a city."""
    return f"It is 21 degrees in {city}."

for responses in (False, True):
    chat = ChatOpenAI(base_url=f"{sys.argv[1]}/v1", model=sys.argv[2], temperature=0, max_tokens=100, use_responses_api=responses)
    for method in ("json_schema", "function_calling"):
        found = chat.with_structured_output(Capital, method=method).invoke("What is the capital of France?")
        assert found == Capital(city="Paris"), found
    turns = [HumanMessage("What is the weather in Paris?")]
    turns.append(chat.bind_tools([get_weather], tool_choice="any", parallel_tool_calls=False).invoke(turns))
    turns += [get_weather.invoke(call) for call in turns[-1].tool_calls]
    answer = "".join(chunk.text for chunk in chat.bind_tools([get_weather]).stream(turns))
    assert "21" in answer, answer
    print(f"LangChain, {'Responses' if responses else 'Chat Completions'}: {found!r}, {turns[1].tool_calls[0]['args']}, {answer!r}")
PYTHON
