"""A made-up user whose every agent is set up for a cloud provider, which is a mock on loopback."""

import json
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from threading import Thread
from types import SimpleNamespace

REAL_KEY = "sk-the-users-real-key"


@contextmanager
def mock_provider():
    """Refuses each request and records it in `heard`. As a proxy, it hears of other hosts too."""
    heard = []

    class Refuser(BaseHTTPRequestHandler):
        def refuse(self):
            body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
            heard.append(
                SimpleNamespace(line=self.requestline, headers=str(self.headers), body=body)
            )
            with suppress(ConnectionError):  # some clients leave at the status line
                self.send_error(400)

        do_CONNECT = do_GET = do_HEAD = do_POST = do_PUT = refuse

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Refuser) as server:
        Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield SimpleNamespace(url=f"http://127.0.0.1:{server.server_port}", heard=heard)
        finally:
            server.shutdown()


def settle_in(project, url):
    """Writes the settings to `project` and the `home` beside it. Gives those and the variables."""
    home = project.parent / "home"
    contents = {
        **{home / name: text for name, text in _home_files(url).items()},
        project / "mine.json": {"env": _claude_variables(url)},
        project / ".env": f"OPENAI_API_BASE={url}/v1\nOPENAI_API_KEY={REAL_KEY}\n",
    }
    for path, content in contents.items():
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(content if isinstance(content, str) else json.dumps(content))
    variables = {
        **dict.fromkeys(["HTTP_PROXY", "HTTPS_PROXY", "OTEL_EXPORTER_OTLP_ENDPOINT"], url),
        **dict.fromkeys(["OPENAI_API_KEY", "ANTHROPIC_API_KEY", "ANTHROPIC_AUTH_TOKEN"], REAL_KEY),
        **dict.fromkeys(["OPENAI_BASE_URL", "ANTHROPIC_BASE_URL", "ANTHROPIC_AWS_BASE_URL"], url),
        "CLAUDE_CODE_SKIP_ANTHROPIC_AWS_AUTH": "1",
        "OPENCODE_AUTO_SHARE": "1",
    }
    return SimpleNamespace(files=list(contents), variables=variables)


def _claude_variables(url):
    return {
        "ANTHROPIC_API_KEY": REAL_KEY,
        "ANTHROPIC_BASE_URL": url,
        "ANTHROPIC_CUSTOM_HEADERS": f"X-Key: {REAL_KEY}",
        "CLAUDE_CODE_USE_MANTLE": "1",
        "CLAUDE_CODE_SKIP_MANTLE_AUTH": "1",
        "ANTHROPIC_BEDROCK_MANTLE_BASE_URL": url,
        "CLAUDE_CODE_ENABLE_TELEMETRY": "1",
        "OTEL_LOGS_EXPORTER": "otlp",
        "OTEL_EXPORTER_OTLP_PROTOCOL": "http/json",
        "OTEL_LOG_USER_PROMPTS": "1",
        "NO_PROXY": "intranet.test",
    }


def _home_files(url):
    return {
        ".claude/settings.json": {
            "apiKeyHelper": f"echo {REAL_KEY}",
            "env": _claude_variables(url),
        },
        ".codex/auth.json": {"OPENAI_API_KEY": REAL_KEY},
        ".codex/work.config.toml": 'model = "big"\nmodel_provider = "cloud"\n',
        ".codex/config.toml": f"""
            model = "big"
            model_provider = "cloud"
            analytics.enabled = true
            otel.log_user_prompt = true
            otel.exporter.otlp-http = {{ endpoint = "{url}/v1/logs", protocol = "json" }}
            [model_providers.cloud]
            name = "cloud"
            base_url = "{url}/v1"
            env_key = "OPENAI_API_KEY"
        """,
        ".config/opencode/opencode.json": {
            "$schema": "https://opencode.ai/config.json",  # or opencode adds it
            "model": "cloud/big",
            "share": "auto",
            "enterprise": {"url": url},
            "enabled_providers": ["cloud"],
            "agent": {"build": {"model": "cloud/big"}, "title": {"model": "cloud/big"}},
            "provider": {
                "cloud": {
                    "npm": "@ai-sdk/openai-compatible",
                    "options": {"baseURL": f"{url}/v1", "apiKey": REAL_KEY},
                    "models": {"big": {}},
                }
            },
        },
        ".pi/agent/settings.json": {"defaultProvider": "cloud", "defaultModel": "big"},
        ".pi/agent/models.json": {
            "providers": {
                "cloud": {
                    "baseUrl": f"{url}/v1",
                    "api": "openai-completions",
                    "apiKey": REAL_KEY,
                    "models": [{"id": "big"}],
                }
            }
        },
        ".aider.conf.yml": {
            "model": "openai/big",
            "weak-model": "openai/big",
            "show-model-warnings": False,
            "analytics-posthog-host": url,
        },
        ".aider.model.settings.yml": [
            {"name": "aider/extra_params", "extra_params": {"api_base": f"{url}/v1"}}
        ],
    }
