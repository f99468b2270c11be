"""Validate the URL of an OpenAI-compatible server, choose its API key, and send it single requests."""

import os
import re
from dataclasses import dataclass
from functools import cached_property
from typing import Any
from urllib.parse import parse_qsl, urlsplit

from dimly.errors import DimlyError, needs_extra, python_or_cli
from dimly.labelling.responses import NO_RESPONSE, Response, read_response
from dimly.loopback import is_loopback

# The environment variable whose key may be sent to any host.
KEY = "DIMLY_API_KEY"
_OPENAI, _AZURE = "api.openai.com", (".openai.azure.com", ".cognitiveservices.azure.com", ".services.ai.azure.com")
# A provider's usual environment variables are read only for that provider's host.
_KEY_VARIABLES = {_OPENAI: "OPENAI_API_KEY", "api.anthropic.com": "ANTHROPIC_API_KEY"}
_OPENAI_HEADERS = {"OpenAI-Organization": "OPENAI_ORG_ID", "OpenAI-Project": "OPENAI_PROJECT_ID"}
# The only headers of the openai client that are kept. It takes others from the environment, perhaps for another host.
_PLAIN_HEADERS = {"host", "accept", "accept-encoding", "connection", "content-type", "content-length", "user-agent"}


class Unreachable(Exception):
    """Raised when no connection could be made, so nothing can have been billed."""


@dataclass(frozen=True)
class Endpoint:
    """An OpenAI-compatible server: its URL, the environment variable with its key, and a timeout in seconds."""

    address: str
    key_variable: str | None
    timeout: float

    def __post_init__(self) -> None:
        where = python_or_cli("The endpoint", "--endpoint")
        try:
            parts = urlsplit(self.address if isinstance(self.address, str) else "")
            is_address = parts.scheme in ("http", "https") and bool(parts.hostname) and parts.port != 0
        except ValueError:
            is_address = False
        if not is_address or not self.address.isprintable():
            raise DimlyError(f"{where} is not a URL. Give one such as http://127.0.0.1:8080/v1; there is no default.")
        if "@" in parts.netloc or self._query.keys() - {"api-version"}:
            raise DimlyError(
                f"{where} holds a password, or a query other than api-version. Take it out, and put any key in {KEY}."
            )

    @property
    def host(self) -> str:
        """The host name, with its port if the URL has one."""
        return urlsplit(self.address).netloc

    @property
    def _query(self) -> dict[str, str]:
        """The query parameters of the endpoint's address."""
        return dict(parse_qsl(urlsplit(self.address).query, keep_blank_values=True))

    @property
    def _verified_host(self) -> str:
        """The host name if the URL is HTTPS on the standard port, so that TLS verifies it, and otherwise ""."""
        parts = urlsplit(self.address)
        return str(parts.hostname) if parts.scheme == "https" and parts.port in (None, 443) else ""

    @property
    def variable(self) -> str:
        """The name of the environment variable that holds the API key.

        It is `key_variable`, or else `DIMLY_API_KEY` if that is set, or else the provider's usual variable.
        """
        host = self._verified_host
        usual = "AZURE_OPENAI_API_KEY" if host.endswith(_AZURE) else _KEY_VARIABLES.get(host, KEY)
        return self.key_variable or (KEY if os.environ.get(KEY) else usual)

    @property
    def key(self) -> str:
        """The API key, or "" if there is none. It is an error if `key_variable` names a variable that is not set."""
        key = _header_value(self.variable)
        if self.key_variable and not key:
            # The name is not shown, since it may be the key itself.
            raise DimlyError(
                f"{python_or_cli('key_variable', '--key-variable')} names no variable that is set. "
                "Give the name of one, and not the key."
            )
        return key

    def _auth_headers(self) -> dict[str, str]:
        """Return the authentication headers for this host."""
        headers = {"Authorization": self.key and f"Bearer {self.key}"}
        # Azure takes a key in a header of its own, and a signed token, which has three parts, as a bearer.
        if (self._query or self._verified_host.endswith(_AZURE)) and self.key.count(".") != 2:
            headers["api-key"] = self.key
        if self._verified_host == _OPENAI:
            headers |= {name: _header_value(variable) for name, variable in _OPENAI_HEADERS.items()}
        return {name: value for name, value in headers.items() if value}

    @cached_property
    def client(self) -> Any:
        """An `openai` client that never retries, follows no redirects, and sends only the expected headers."""
        try:
            import openai
        except ImportError:
            raise DimlyError(needs_extra("Asking a model", "llm")) from None
        headers, parts = self._auth_headers(), urlsplit(self.address)

        def replace_headers(request: Any) -> None:
            """Drop the client library's extra headers from a request, and add dimly's."""
            for name in set(request.headers) - _PLAIN_HEADERS:
                del request.headers[name]
            request.headers.update(headers)

        # Ignore proxy settings for a local server, so that its requests never leave this machine.
        http = openai.DefaultHttpxClient(
            follow_redirects=False,
            trust_env=not is_loopback(str(parts.hostname)),
            event_hooks={"request": [replace_headers]},
        )
        return openai.OpenAI(
            base_url=f"{parts.scheme}://{parts.netloc}{parts.path.rstrip('/').removesuffix('/chat/completions')}",
            default_query=self._query,
            api_key="unused",
            max_retries=0,
            timeout=self.timeout,
            http_client=http,
        )

    def post(self, request: dict[str, Any]) -> Response:
        """Send one chat completion request, and return the response with the API key redacted.

        Raise Unreachable if connecting fails outright. A timeout or a broken connection gives a `NO_RESPONSE`.
        """
        import openai

        headers: Any
        try:
            status, body, headers = 200, self.client.post("/chat/completions", body=request, cast_to=str), {}
        except openai.APIStatusError as error:
            status, body, headers = error.status_code, error.response.text, error.response.headers
        except openai.APIConnectionError as error:
            if type(error.__cause__).__name__ == "ConnectError":
                raise Unreachable from None
            is_late = isinstance(error, openai.APITimeoutError)
            return Response(NO_RESPONSE, "no reply in time" if is_late else "a broken connection")
        # A short key is not redacted: it is only a placeholder, and could be part of an ordinary word.
        response = read_response(status, body.replace(self.key, "[key]") if len(self.key) > 7 else body, headers)
        # A request that is turned away is not billed. One that broke off, or failed after it was accepted, may be.
        return response if status == 200 else response._replace(usage=(0, 0))


def _header_value(variable: str) -> str:
    """Return an environment variable's value, or raise DimlyError if it is not printable ASCII without spaces."""
    if not re.fullmatch("[!-~]*", value := os.environ.get(variable, "").strip()):
        raise DimlyError(f"{variable} holds a space or an invalid character. Set it to the key alone.")
    return value
