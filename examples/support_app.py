"""A support bot in three versions that calls llama-server through the Anthropic and OpenAI SDKs.

python examples/support_app.py 1    a static system prompt
python examples/support_app.py 2    version 1 with a leading timestamp, which invalidates the cache
python examples/support_app.py 3    version 1 reworded, which causes only one cache miss
"""

import argparse
from datetime import UTC, datetime

import anthropic
import openai

import cachewatch

MODEL = "support-model"
PRODUCTS = ("kettle", "toaster", "blender", "lamp", "heater", "fan", "radio", "iron")
COUNTRIES = ("France", "Spain", "Japan", "Canada", "Kenya")
POLICY = "\n".join(
    f"A {product} sold in {country} can be returned within {14 + 7 * index} days, with its "
    "receipt and in its own box. We pay the postage if it is faulty."
    for index, country in enumerate(COUNTRIES)
    for product in PRODUCTS
)


def build_system_prompt(version: str) -> str:
    if version == "3":
        return f"Answer Acme's customers briefly and kindly, following this policy.\n{POLICY}"
    prompt = f"You answer Acme's customers. Be brief and follow this policy.\n{POLICY}"
    if version == "2":
        return f"Current time: {datetime.now(UTC).isoformat()}\n{prompt}"
    return prompt


def call_anthropic(
    client: anthropic.Anthropic, system_prompt: str, question: str
) -> tuple[int, int, int]:
    """Return the input tokens (including cache reads), cache read tokens and output tokens."""
    usage = client.messages.create(
        model=MODEL,
        max_tokens=4,
        system=[{"type": "text", "text": system_prompt, "cache_control": {"type": "ephemeral"}}],
        messages=[{"role": "user", "content": question}],
    ).usage
    cache_read_tokens = usage.cache_read_input_tokens or 0
    cache_write_tokens = usage.cache_creation_input_tokens or 0
    input_tokens = usage.input_tokens + cache_read_tokens + cache_write_tokens
    return input_tokens, cache_read_tokens, usage.output_tokens


def call_openai(client: openai.OpenAI, system_prompt: str, question: str) -> tuple[int, int, int]:
    usage = client.chat.completions.create(
        model=MODEL,
        max_tokens=4,
        messages=[
            {"role": "system", "content": system_prompt},
            {"role": "user", "content": question},
        ],
    ).usage
    return usage.prompt_tokens, usage.prompt_tokens_details.cached_tokens, usage.completion_tokens


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("version", choices=["1", "2", "3"])
    parser.add_argument("--calls", type=int, default=30)
    parser.add_argument("--llama-url", default="http://127.0.0.1:8089")
    options = parser.parse_args()

    cachewatch.instrument(service="helpdesk", version=options.version)

    anthropic_client = anthropic.Anthropic(base_url=options.llama_url, api_key="unused")
    openai_client = openai.OpenAI(base_url=f"{options.llama_url}/v1", api_key="unused")
    usages = []
    for index in range(options.calls):
        system_prompt = build_system_prompt(options.version)
        question = f"Order {1000 + index}: can I return my {PRODUCTS[index % len(PRODUCTS)]}?"
        with cachewatch.feature("support-reply"):
            if index % 2:
                usages.append(call_openai(openai_client, system_prompt, question))
            else:
                usages.append(call_anthropic(anthropic_client, system_prompt, question))

    input_tokens, cache_read_tokens, output_tokens = map(sum, zip(*usages, strict=True))
    print(
        f"{len(usages)} calls: {input_tokens} input tokens ({cache_read_tokens} cache read), "
        f"{output_tokens} output tokens"
    )


if __name__ == "__main__":
    main()
