"""What the server refuses beyond. `docs/server.md` states each of these."""

BODY_BYTES = 32 * 2**20  # without its images and files
ATTACHED_BYTES = 128 * 2**20  # of those, in base64; beyond it the oldest are dropped
SENT_BYTES = 4 * 2**30  # with all of them
BODY_SECONDS = 60.0  # for a body to arrive
NESTING = 64
JSON_VALUES = 2_000_000  # each costs tens of bytes once parsed
MESSAGES = 20_000
TOOLS = 512
SCHEMA_BYTES = 256 * 2**10  # all the schemas of one grammar
STOP_STRINGS = 16
STOP_LENGTH = 1024
N = 16
PROMPTS = 64
TOP_LOGPROBS = 20
COUNTED_TOKENS = 2**20  # of a prompt that is only counted, if the context is smaller
STORED_RESPONSES = 1000
STORED_BYTES = 128 * 2**20
STORED_ATTACHED_BYTES = 2 * ATTACHED_BYTES

PREPARING_THREADS = 4
LOAD_SECONDS = 120.0  # that a request waits for its model, before it is told to try again
KEEP_ALIVE_SECONDS = 5.0
LONG_PROMPT_TOKENS = 512  # with more to read, a prompt reports its progress
LOGGED_PROGRESS_SECONDS = 10.0
STALLED_READER_SECONDS = 600.0
RETRY_AFTER_SECONDS = 2
