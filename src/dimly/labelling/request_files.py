"""Build and filter request files for the batch APIs of OpenAI and Anthropic."""

import json
from collections.abc import Container, Iterable, Iterator
from pathlib import Path
from typing import Any

from dimly.checking.events import Voter
from dimly.errors import DimlyError
from dimly.labelling.questions import chat_request

# The most requests and bytes in one batch.
LIMITS = {"openai": (50_000, 200_000_000), "anthropic": (100_000, 256_000_000)}
# The bytes before, between and after the requests, and the suffix: JSON Lines for OpenAI, one object for Anthropic.
_FRAMES = {"openai": (b"", b"\n", b"\n", "jsonl"), "anthropic": (b'{"requests": [\n', b",\n", b"\n]}\n", "json")}


def request_files(
    provider: str, voter: Voter, texts: Iterable[tuple[str, str]], max_tokens: int
) -> Iterator[tuple[str, bytes]]:
    """Yield the name and content of each batch file, split to stay within the provider's limits.

    `texts` has pairs of a question id and its text.
    """
    start, between, end, suffix = _FRAMES[provider]
    lines = (
        json.dumps(_batch_request(provider, voter, *pair, max_tokens), ensure_ascii=False).encode() for pair in texts
    )
    max_requests, max_bytes = LIMITS[provider]
    for number, part in enumerate(_split_into_chunks(lines, max_requests, max_bytes - len(start + end)), start=1):
        yield f"requests-{number}.{suffix}", start + between.join(part) + end


def request_paths(folder: Path) -> list[Path]:
    """Return the paths of the batch request files in a folder."""
    return [path for path in sorted(folder.glob("requests-*.json*")) if path.stem.removeprefix("requests-").isdigit()]


def filter_requests(content: bytes, ids: Container[str]) -> bytes:
    """Return a batch file's content with only the requests whose id is in `ids`, or empty bytes if none is left."""
    is_one_body = content.lstrip().startswith(b'{"requests"')
    requests = json.loads(content)["requests"] if is_one_body else map(json.loads, filter(None, content.splitlines()))
    lines = [json.dumps(request, ensure_ascii=False).encode() for request in requests if request["custom_id"] in ids]
    start, between, end, _ = _FRAMES["anthropic" if is_one_body else "openai"]
    return start + between.join(lines) + end if lines else b""


def _batch_request(provider: str, voter: Voter, custom_id: str, text: str, max_tokens: int) -> dict[str, Any]:
    """Return one batch request in the provider's format.

    A batch cannot be tested first, so options that some models reject, such as a temperature, are left out.
    """
    body = chat_request(voter, text)
    if provider == "openai":
        body |= {"max_completion_tokens": max_tokens}
        return {"custom_id": custom_id, "method": "POST", "url": "/v1/chat/completions", "body": body}
    params = {
        "model": voter.name,
        "max_tokens": max_tokens,
        "system": voter.instructions,
        "messages": body["messages"][1:],
    }
    return {"custom_id": custom_id, "params": params}


def _split_into_chunks(lines: Iterable[bytes], max_lines: int, max_bytes: int) -> Iterator[list[bytes]]:
    """Yield the lines in chunks of at most `max_lines` lines and `max_bytes` bytes, counting the separators."""
    part, size = list[bytes](), 0
    for line in lines:
        if len(line) + 2 > max_bytes:
            raise DimlyError("One request is larger than a whole batch may be. Shorten the texts or the prompt.")
        if len(part) == max_lines or size + len(line) + 2 > max_bytes:
            yield part
            part, size = [], 0
        part.append(line)
        size += len(line) + 2
    if part:
        yield part
