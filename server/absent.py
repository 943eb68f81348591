"""What a client is told of a route that the server does not have."""

_EMBEDDINGS = (
    "This server writes text, and makes no embeddings. Point the client's embedding model at "
    "another server, such as Ollama or LM Studio."
)
_NO_STORE = "Name a model and its settings in the server's settings file, under [models.NAME]."
_REMEDIES = {
    "/v1/embeddings": _EMBEDDINGS,
    "/api/embed": _EMBEDDINGS,
    "/api/embeddings": _EMBEDDINGS,
    "/api/pull": (
        "A request never starts a download. On the server's machine, run `dflash2 pull MODEL` "
        "with the name of an MLX model on Hugging Face. /api/tags lists those that are there."
    ),
    "/api/delete": "A request never removes a model. On the server's machine, run `dflash2 rm`.",
    "/api/push": "A request never uploads a model. Use Hugging Face's `hf upload`.",
    "/api/create": _NO_STORE,
    "/api/copy": _NO_STORE,
    "/api/blobs": _NO_STORE,
}
_WRONG_URL = (
    "The base URL ends in /v1 for OpenAI's clients, and before it for Anthropic's and Ollama's. "
    "/openapi.json lists the routes."
)


def about_absent(method: str, path: str) -> str:
    route = "/".join(path.split("/")[:3])
    return f"There is no {method} {path:.100}. {_REMEDIES.get(route, _WRONG_URL)}"
