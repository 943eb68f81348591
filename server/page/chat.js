const FIRST_RETRY_MS = 250;
const LONGEST_RETRY_MS = 4000;
const LOADING_REFRESH_MS = 500;
const BLOCK_CHARACTERS = 1000;
const NEAR_END_PIXELS = 40;

const chat = $("#chat");

// A turn is { question, pictures, seed, reply, rerun }. The last two are runs, and only the reply
// is history. While a rerun is written, `earlierRerun` holds the one that it may replace.
// The seed makes both runs exact, so they have the same text even if it is sampled.
// A picture is a data URL, or null if a reload has lost it.
let turns = [];
let attached = []; // the pictures of the message being written
let running = null; // the AbortController of the run being written
let cards = []; // the entries of /v1/models, while the server gives them
let card = null; // the picked model's. What only a load shows is null in it until then.
let outage = null; // the error that the server gives in its place
let isLoading = false;
let wantsModel = null; // the name that the user picked, which the server may no longer have
let wantsDrafts = null; // null until the user chooses, so that the server's default holds

// ---- Runs: one answer of the model, as plain data that can be stored

function newRun() {
  return {
    model: null, // that answered
    loading: null, // what the server says while the run waits for its model
    progress: null, // of a long prompt: { done, total }
    isDrafted: false,
    reasoning: [], // pieces, each [text, whether it was drafted, the run's speed up to there]
    answer: [],
    speed: 0,
    acceptance: 0,
    picturesLeftOut: 0, // of the history, by the server
    end: null, // then "whole", "length", "full", "caught up" (a rerun), "stopped" or "failed"
  };
}

const textOf = (pieces) => pieces.map(([text]) => text).join("");
const allText = (run) => textOf(run.reasoning) + textOf(run.answer);
const wasBrokenOff = (run) => run.end === "stopped" || run.end === "failed";
const hasText = (run) => run.reasoning.length + run.answer.length > 0;
const isUnanswered = (run) => !run.end && !run.speed && !hasText(run);
const cameToNothing = (run) => wasBrokenOff(run) && !hasText(run);

// The speed that the run had when its text reached `length`.
function speedAt(run, length) {
  if (length >= allText(run).length) return run.speed;
  let written = 0;
  const reached = ([text]) => (written += text.length) >= length;
  const [, , speed] = [...run.reasoning, ...run.answer].find(reached);
  return speed ?? 0; // an earlier version of the page stored none
}

function userMessage({ question, pictures }) {
  const images = pictures.filter(Boolean).map((url) => ({ type: "image_url", image_url: { url } }));
  if (!images.length) return { role: "user", content: question };
  return { role: "user", content: [...images, { type: "text", text: question }] };
}

function assistantMessage({ answer, reasoning }) {
  return { role: "assistant", content: textOf(answer), reasoning_content: textOf(reasoning) };
}

// The turn's question, after the chat as it was when that was first asked.
function messagesFor(turn) {
  const history = turns.slice(0, turns.indexOf(turn)).flatMap((earlier) => [
    userMessage(earlier),
    assistantMessage(earlier.reply),
  ]);
  return [...history, userMessage(turn)];
}

// ---- Storing the chat

// A picture is stored as its ticket. One without a ticket is stored whole if there is room, and
// never at the cost of the text.
function rememberChat() {
  const withPictures = (stored) => turns.map((t) => ({ ...t, pictures: t.pictures.map(stored) }));
  if (remember("turns", withPictures((url) => tickets.get(url) ?? url))) return;
  remember("turns", withPictures((url) => tickets.get(url) ?? null));
}

async function recallPicture(stored) {
  if (stored?.secret) return unshelve(stored).catch(() => null);
  if (stored) await shelve(stored).catch(() => {}); // it was stored whole
  return stored;
}

// ---- The server

let retry = null;

// Finds out what models the server has now, and keeps asking until it has something.
async function connect({ signal, retryMs = FIRST_RETRY_MS } = {}) {
  let problem = null;
  try {
    cards = (await (await request("v1/models", { signal })).json()).data;
  } catch (error) {
    if (signal?.aborted) return;
    [cards, problem] = [[], error];
  }
  pickCard();
  const needsKey = problem?.code === "invalid_api_key";
  isLoading = problem?.code === "loading";
  clearTimeout(retry);
  if (problem && !needsKey) connectLater(retryMs);
  if (needsKey) askForKey();
  else closeKeyForm();
  outage = needsKey ? null : problem;
  showControls();
}

function pickCard() {
  card = cards.find(({ id }) => id === wantsModel) ?? cards[0] ?? null;
}

// Before the request itself, as only a loaded model's card says whether it drafts or sees.
async function loadModel(turn, run, signal) {
  const watching = new AbortController();
  const waiting = `Waiting for ${card.id} to load…`;
  const show = (status) => {
    run.loading = status?.loading ?? waiting;
    drawSoon(turn);
  };
  show(null);
  watchStatus(watching.signal, LOADING_REFRESH_MS, show);
  try {
    await request(`v1/models/${encodeURIComponent(card.id)}?load=true`, { signal });
  } finally {
    watching.abort();
    run.loading = null;
  }
  await connect({ signal });
}

// Ever less often, as each try is a line in the server's log.
function connectLater(ms) {
  retry = setTimeout(connect, ms, { retryMs: Math.min(2 * ms, LONGEST_RETRY_MS) });
}

function bodyFor(turn, isDrafted) {
  const stream_options = { include_drafts: true, include_usage: true };
  const messages = messagesFor(turn);
  const body = { model: card.id, messages, seed: turn.seed, stream: true, stream_options };
  // Where the server's default will do, it stays: it may be a fixed block size.
  if (!isDrafted) body.block_size = 1;
  else if (!card.drafts) body.block_size = "auto";
  return JSON.stringify(body);
}

// Writes the model's answer to the turn's question into `run`, up to `enough` characters.
async function stream(turn, run, signal, enough = Infinity) {
  const { id, max_context } = card;
  run.model = id;
  const options = { method: "POST", body: bodyFor(turn, run.isDrafted), signal };
  const response = await request("v1/chat/completions", options);
  run.picturesLeftOut = Number(response.headers.get("X-Dflash2-Images-Left-Out"));
  drawSoon(turn);
  let end = "whole";
  let written = 0;
  const onProgress = (progress) => {
    run.progress = progress;
    drawSoon(turn);
  };
  for await (const chunk of chunks(response, onProgress)) {
    signal.throwIfAborted();
    run.model = chunk.model ?? id;
    written += addChunk(run, chunk);
    if (chunk.choices[0]?.finish_reason === "length") end = "length";
    if (end === "length" && chunk.usage?.total_tokens >= max_context) end = "full";
    if (written >= enough) {
      end = "caught up";
      break;
    }
    drawSoon(turn);
  }
  run.end = end;
}

// Gives the number of characters added.
function addChunk(run, { choices, drafting }) {
  if (drafting?.tokens_per_second) {
    run.speed = drafting.tokens_per_second;
    run.acceptance = drafting.acceptance_length;
  }
  const { reasoning_content: thought, content } = choices[0]?.delta ?? {};
  if (thought) run.reasoning.push([thought, drafting?.from_draft, run.speed]);
  if (content) run.answer.push([content, drafting?.from_draft, run.speed]);
  return (thought?.length ?? 0) + (content?.length ?? 0);
}

const isTooLong = (error) => ["context_length_exceeded", "body_too_large"].includes(error.code);

// Whether the server would take the turn's question as the first of a chat.
async function fitsAlone({ question, pictures }, signal) {
  const { id, max_context } = card;
  const images = pictures.filter(Boolean).map((image_url) => ({ type: "input_image", image_url }));
  const input = [{ role: "user", content: [...images, { type: "input_text", text: question }] }];
  const options = { method: "POST", body: JSON.stringify({ model: id, input }), signal };
  const counted = await (await request("v1/responses/input_tokens", options)).json();
  return counted.input_tokens < max_context;
}

// ---- The header and the footer

const NO_PICTURES = "This model cannot read pictures.";

const showError = (text) => say($("#error"), text);
const mayDraft = () => Boolean(card) && card.may_draft !== false;
const draftsNext = () => mayDraft() && (wantsDrafts ?? card.drafts ?? true);
const readsNoPictures = () => card?.reads_images === false;
const canSend = () => !isLoading && !(attached.length && readsNoPictures());

function status() {
  if (isLoading) return outage.message.replace("Try again shortly.", "You can send after that.");
  // They were attached while the model loaded, or for another model.
  if (attached.length && readsNoPictures()) return `${NO_PICTURES} Remove them to send the text.`;
  if (card?.loaded === false && !running) return "Your next message waits while this model loads.";
  return outage?.message;
}

function showPicker() {
  const picker = $("#model");
  const labels = cards.map(({ id, loaded }) => (loaded === false ? `${id} (not loaded)` : id));
  // New options would close a list that the user has just opened.
  if (labels.join("") !== picker.textContent) {
    picker.replaceChildren(...cards.map(({ id }, index) => new Option(labels[index], id)));
  }
  picker.value = card?.id;
  picker.disabled = cards.length < 2 || Boolean(running);
}

function showMeters() {
  const latest = turns.at(-1)?.reply;
  $("#speed").textContent = figure(latest?.speed, 1);
  $("#acceptance").textContent = figure(latest?.acceptance, 2);
}

function learned(gain) {
  if (!gain) return null;
  const percent = Math.round(100 * (gain - 1));
  return `The drafter is learning: ${percent > 0 ? `${percent}% more tokens a cycle` : "no gain yet"}`;
}

function showControls() {
  const hasNoDrafter = card?.may_draft === false;
  say($("#status"), status());
  showPicker();
  $("#drafting").checked = draftsNext();
  $("#drafting").disabled = !mayDraft();
  $("#legend").hidden = hasNoDrafter;
  $("#no-drafter").hidden = !hasNoDrafter;
  say($("#learned"), learned(card?.learned_gain));
  $("#attach").hidden = !card || readsNoPictures();
  $("#send").disabled = !canSend();
  $("#send").hidden = Boolean(running);
  $("#stop").hidden = !running;
  keepingEnd(() => turns.forEach(drawCompareButton));
}

function askForKey() {
  showError($("#key").value.trim() ? "The key is wrong." : "This server needs its API key.");
  $("#key-form").hidden = false;
  $("#key").select();
}

function closeKeyForm() {
  if ($("#key-form").hidden) return;
  $("#key-form").hidden = true;
  showError(null);
  $("#message").focus();
}

function setMessage(text) {
  $("#message").value = text;
  noticeMessage();
}

function noticeMessage() {
  noticeScroll(); // before the box grows, which moves the chat's end out of view
  $("#box").dataset.text = $("#message").value;
  remember("message", $("#message").value);
}

// The server's words are for programs, which can drop old turns and know a request's fields.
async function explain(error, turn, signal) {
  if (!isTooLong(error)) {
    const pictureAt = /The image at messages\[\d+\]\.content\[(\d+)\]\S*/;
    return error.message.replace(pictureAt, (_, index) => `Picture ${Number(index) + 1}`);
  }
  const room = error.code === "body_too_large" ? "one request" : "the model's context";
  if (turn !== turns[0] && (await fitsAlone(turn, signal).catch(() => false))) {
    return `The chat no longer fits in ${room}. Press New chat to start again.`;
  }
  const orPictures = turn.pictures.length ? ", or send fewer or smaller pictures" : "";
  return `This message is too long for ${room}. Shorten it${orPictures}.`;
}

// ---- Attaching pictures

// How the files begin that the server reads. It goes by that, and not by a file's name.
const SIGNATURES = {
  "image/png": /^\x89PNG/,
  "image/jpeg": /^\xff\xd8\xff/,
  "image/webp": /^RIFF.{4}WEBP/s,
  "image/gif": /^GIF8[79]a/,
};

const pictureOf = (src) => Object.assign(new Image(), { src, alt: "An attached picture" });

function setAttached(pictures) {
  attached = pictures;
  const buttons = pictures.map((url, index) => {
    const button = fromTemplate("#attachment");
    button.setAttribute("aria-label", `Remove picture ${index + 1}`);
    button.prepend(pictureOf(url));
    button.onclick = () => {
      setAttached(attached.filter((_, other) => other !== index));
      showError(null);
      $("#message").focus();
    };
    return button;
  });
  $("#attached").replaceChildren(...buttons);
  showControls();
}

function dataUrl(blob) {
  return new Promise((resolve, reject) => {
    const reader = new FileReader();
    reader.onload = () => resolve(reader.result);
    reader.onerror = () => reject(reader.error);
    reader.readAsDataURL(blob);
  });
}

// Gives the file's data URL, or throws what to tell the user.
async function readPicture(file) {
  const unreadable = () => {
    throw new Error(`${file.name} is damaged or cannot be opened. Save it again.`);
  };
  const head = await file.slice(0, 12).arrayBuffer().catch(unreadable);
  const start = String.fromCharCode(...new Uint8Array(head));
  const type = Object.keys(SIGNATURES).find((type) => SIGNATURES[type].test(start));
  if (!type) throw new Error(`${file.name} is not a PNG, JPEG, WebP or GIF. Save it as one.`);
  const url = await dataUrl(new Blob([file], { type })).catch(unreadable);
  const shown = (onload, onerror) => Object.assign(pictureOf(url), { onload, onerror });
  await new Promise(shown).catch(unreadable);
  return url;
}

let attaching = Promise.resolve(); // until the files given so far are read

function attach(files) {
  attaching = attaching.then(() => attachNow(files));
}

async function attachNow(files) {
  if (readsNoPictures()) return showError(`${NO_PICTURES} Nothing was attached.`);
  const refusals = [];
  showError(null);
  for (const file of files) {
    try {
      const url = await readPicture(file);
      await shelve(url).catch(() => {}); // `rememberChat` does without a ticket
      setAttached([...attached, url]);
    } catch (error) {
      refusals.push(error.message);
      showError(refusals.join(" "));
    }
  }
}

// ---- Scrolling: the end stays in view until the reader moves up, however little

let isFollowing = true;
let lastTop = 0;

function noticeScroll() {
  const moved = chat.scrollTop - lastTop;
  const below = chat.scrollHeight - chat.scrollTop - chat.clientHeight;
  // With nothing below, it was the browser that moved up, as the chat got more room.
  if (moved < 0 && below >= 1) isFollowing = false;
  if (moved > 0 && below < NEAR_END_PIXELS) isFollowing = true;
  lastTop = chat.scrollTop;
}

function scrollToEnd() {
  chat.scrollTop = chat.scrollHeight;
  lastTop = chat.scrollTop;
  isFollowing = true;
}

function keepingEnd(change = () => {}) {
  noticeScroll(); // its event may not have come yet
  change();
  if (isFollowing) scrollToEnd();
}

// ---- Drawing the chat. Text only ever becomes text nodes: its markup must not be the page's.

const END_NOTES = {
  length: "cut off at the token limit",
  full: "cut off, as the context is full: press New chat",
  "caught up": "ended at the reply's length",
  stopped: "stopped",
  failed: "failed",
};
const articles = new WeakMap(); // of each turn
const piecesDrawn = new WeakMap(); // in each element
let frame = null;

function addTurn(turn) {
  const article = fromTemplate("#turn");
  const pictures = turn.pictures.map((url) => (url ? pictureOf(url) : fromTemplate("#lost")));
  $(".pictures", article).append(...pictures);
  $(".question", article).textContent = turn.question;
  $(".reply", article).append(fromTemplate("#run"));
  $(".compare", article).onclick = () => compare(turn);
  articles.set(turn, article);
  turns.push(turn);
  chat.append(article);
  drawTurn(turn);
}

// Chunks can come much faster than frames, and each drawing costs a layout.
function drawSoon(turn) {
  frame ??= requestAnimationFrame(() => drawNow(turn));
}

function drawNow(turn) {
  cancelAnimationFrame(frame);
  frame = null;
  if (!turns.includes(turn)) return; // a new chat has begun
  keepingEnd(() => {
    showMeters();
    drawTurn(turn);
  });
}

function drawTurn(turn) {
  const article = articles.get(turn);
  drawRun($(".reply", article), turn.reply);
  if (turn.rerun) drawComparison(article, turn);
}

function drawRun(element, run) {
  element.setAttribute("aria-busy", !run.end);
  say($(".left-out", element), leftOutNote(run.picturesLeftOut));
  $(".thinking", element).hidden = run.reasoning.length === 0;
  drawPieces($(".reasoning", element), run.reasoning);
  drawPieces($(".answer", element), run.answer);
  say($(".outcome", element), outcome(run));
  const bar = $("progress", element);
  bar.hidden = !(isUnanswered(run) && run.progress);
  if (run.progress) bar.value = run.progress.done / run.progress.total;
}

function leftOutNote(count) {
  if (!count) return null;
  const pictures = count === 1 ? "1 earlier picture" : `${count} earlier pictures`;
  return `The model did not get ${pictures} of this chat for this reply.`;
}

function readingNote(progress) {
  if (!progress) return "Reading the prompt…";
  return `Reading the prompt: ${count(progress.done)} of ${count(progress.total)} tokens`;
}

function outcome(run) {
  if (isUnanswered(run)) return run.loading ?? readingNote(run.progress);
  const notes = [run.model, run.isDrafted ? "Drafting on" : "Drafting off"].filter(Boolean);
  if (run.speed) {
    notes.push(`${figure(run.speed, 1)} tokens per second`);
    notes.push(`acceptance length ${figure(run.acceptance, 2)}`);
  }
  if (END_NOTES[run.end]) notes.push(END_NOTES[run.end]);
  return notes.join(" · ");
}

// Adds the pieces that are new. A browser lays out a changed block whole, so a long text is cut
// into blocks at the ends of lines, and a frame costs the same however much came before.
function drawPieces(element, pieces) {
  const addBlock = () => element.appendChild(document.createElement("div"));
  let block = element.lastChild ?? addBlock();
  for (const [text, isDraft] of pieces.slice(piecesDrawn.get(element) ?? 0)) {
    const lineStart = text.lastIndexOf("\n") + 1;
    write(block, text.slice(0, lineStart), isDraft);
    if (lineStart && block.textContent.length > BLOCK_CHARACTERS) block = addBlock();
    write(block, text.slice(lineStart), isDraft);
  }
  piecesDrawn.set(element, pieces.length);
}

function write(block, text, isDraft) {
  if (!text) return;
  const className = isDraft ? "draft" : "";
  if (block.lastChild?.className === className) {
    block.lastChild.firstChild.appendData(text);
  } else {
    block.append(Object.assign(document.createElement("span"), { className, textContent: text }));
  }
}

// Speeds of two different models, or of two different prompts, would say nothing about drafting.
function canCompare(turn) {
  const hasLostPicture = ({ pictures }) => pictures.includes(null);
  if (turns.slice(0, turns.indexOf(turn) + 1).some(hasLostPicture)) return false;
  return Boolean(card?.may_draft) && card.id === turn.reply.model;
}

function drawCompareButton(turn) {
  const button = $(".compare", articles.get(turn));
  button.textContent = turn.reply.isDrafted ? "Rerun without drafts" : "Rerun with drafts";
  button.hidden = !turn.reply.end || !canCompare(turn);
  button.disabled = Boolean(running);
}

// How many characters of the two runs count: no more than a run has that was broken off.
function comparedLength(reply, rerun) {
  if (!wasBrokenOff(reply) && !wasBrokenOff(rerun)) return Infinity;
  return Math.min(allText(reply).length, allText(rerun).length);
}

function drawComparison(article, { reply, rerun }) {
  const panel = $(".comparison", article) ?? addComparison(article);
  const length = rerun.end ? comparedLength(reply, rerun) : Infinity;
  const runs = reply.isDrafted ? [reply, rerun] : [rerun, reply];
  const [drafted, plain] = runs.map((run) => speedAt(run, length));
  drawSpeed($(".drafted", panel), drafted, Math.max(drafted, plain));
  drawSpeed($(".plain", panel), plain, Math.max(drafted, plain));
  say($(".verdict", panel), verdict(reply, rerun, drafted && plain && drafted / plain));
  drawRun($(".rerun", panel), rerun);
}

function addComparison(article) {
  const panel = fromTemplate("#comparison");
  $(".rerun", panel).append(fromTemplate("#run"));
  return article.appendChild(panel);
}

function drawSpeed(row, speed, fastest) {
  $(".bar", row).style.width = speed ? `${(100 * speed) / fastest}%` : 0;
  $(".rate", row).textContent = `${figure(speed, 1)} tokens per second`;
}

function verdict(reply, rerun, ratio) {
  if (!rerun.end) return "Running the same turn again…";
  if (wasBrokenOff(rerun)) return `The rerun ${END_NOTES[rerun.end]} before its end.`;
  const speed = `Drafting ran at ${ratio.toFixed(2)}× the plain speed`;
  if (!wasBrokenOff(reply)) {
    const text = allText(reply) === allText(rerun) ? "the same text" : "a different text";
    return ratio ? `${speed}, and wrote ${text}.` : "The reply is too short to time.";
  }
  const timing = ratio ? `${speed} over the same length.` : "Too little was timed to compare.";
  const isSame = allText(rerun).startsWith(allText(reply));
  return `${timing} The text is ${isSame ? "the same as far as it went" : "different"}.`;
}

// ---- What the user does

// Runs `work` as the one thing that Stop stops, and records in `run` how it ended.
async function perform(turn, run, work) {
  running = new AbortController();
  const { signal } = running;
  showError(null);
  showControls();
  drawNow(turn);
  try {
    await connect({ signal }); // the server may have been restarted with another model
    if (card?.loaded === false) await loadModel(turn, run, signal);
    signal.throwIfAborted();
    if (card) await work(signal);
    else run.end = "failed"; // `connect` has said why
  } catch (error) {
    run.end = signal.aborted ? "stopped" : "failed";
    const explanation = await explain(error, turn, signal);
    if (!signal.aborted) showError(explanation);
  }
  running.abort(); // or the server would write the rest of a rerun that has caught up
  running = null;
  drawNow(turn);
  showControls();
}

async function send(question, pictures) {
  const [seed] = crypto.getRandomValues(new Uint32Array(1));
  const turn = { question, pictures, seed, reply: newRun(), rerun: null };
  addTurn(turn);
  scrollToEnd();
  await perform(turn, turn.reply, async (signal) => {
    turn.reply.isDrafted = draftsNext();
    // With nothing written the message goes back into the box, where the status says why.
    if (pictures.length && readsNoPictures()) turn.reply.end = "failed";
    else await stream(turn, turn.reply, signal);
  });
  if (turns.includes(turn) && cameToNothing(turn.reply)) takeBackLastTurn();
  rememberChat();
}

// The question goes back into the box, ahead of anything typed since.
function takeBackLastTurn() {
  const turn = turns.pop();
  articles.get(turn).remove();
  showMeters();
  setMessage([turn.question, $("#message").value].filter(Boolean).join("\n"));
  setAttached([...turn.pictures.filter(Boolean), ...attached]);
}

// Asking again in the chat would not do: the drafts would copy the first answer.
async function compare(turn) {
  const rerun = { ...newRun(), isDrafted: !turn.reply.isDrafted };
  const enough = wasBrokenOff(turn.reply) ? allText(turn.reply).length : Infinity;
  turn.earlierRerun = turn.rerun;
  setRerun(turn, rerun);
  await perform(turn, rerun, (signal) => {
    if (canCompare(turn)) return stream(turn, rerun, signal, enough);
    throw failure("changed", "The server's model or drafter has changed since that reply.");
  });
  keepBetterRerun(turn);
  drawNow(turn);
  rememberChat();
}

// A rerun that was broken off does not replace one that finished.
function keepBetterRerun(turn) {
  const { rerun, earlierRerun: earlier = null } = turn;
  const isWorse = wasBrokenOff(rerun) && earlier && !wasBrokenOff(earlier);
  if (isWorse || cameToNothing(rerun)) setRerun(turn, earlier);
  delete turn.earlierRerun;
}

function setRerun(turn, rerun) {
  turn.rerun = rerun;
  $(".comparison", articles.get(turn))?.remove();
}

function clearChat() {
  running?.abort();
  turns = [];
  for (const url of tickets.keys()) if (!attached.includes(url)) tickets.delete(url);
  rememberChat();
  chat.replaceChildren();
  showError(null);
  showMeters();
}

async function restoreChat() {
  for (const turn of recall("turns") ?? []) {
    // An earlier version of the page stored no pictures.
    turn.pictures = await Promise.all((turn.pictures ?? []).map(recallPicture));
    // Leaving the page stopped whatever was being written.
    turn.reply.end ??= "stopped";
    if (turn.rerun) turn.rerun.end ??= "stopped";
    addTurn(turn);
    if (turn.rerun) keepBetterRerun(turn);
    drawNow(turn);
  }
  if (turns.length && cameToNothing(turns.at(-1).reply)) takeBackLastTurn();
  rememberChat();
  showMeters();
}

async function restore() {
  $("#key").value = recall("key") ?? "";
  wantsModel = recall("model");
  wantsDrafts = recall("drafting");
  setMessage(recall("message") ?? "");
  await restoreChat().catch(clearChat); // another version of the page stored it
  noticeMessage(); // which the user may have typed meanwhile
  showControls();
}

async function submitMessage() {
  await attaching; // an Enter right after a paste sends the picture too
  const text = $("#message").value;
  if (running || !canSend() || !(text.trim() || attached.length)) return;
  const pictures = attached;
  setMessage("");
  setAttached([]);
  send(text, pictures);
}

// Before the handlers below, any of which could store a chat that is only half restored.
await restore();

// A click can put another button under the pointer: Stop for Send, or the next picture for the one
// removed. So a double click's second half presses none.
document.addEventListener("click", (event) => {
  if (event.detail <= 1 || !event.target.closest("button")) return;
  event.preventDefault();
  event.stopPropagation();
  $("#message").focus();
}, { capture: true });

$("#send").onclick = (event) => {
  event.preventDefault();
  $("#message").focus();
  submitMessage();
};
$("#stop").onclick = () => {
  $("#message").focus();
  running?.abort();
};
$("#message").oninput = noticeMessage;
$("#attach").onclick = () => $("#files").click();
$("#files").onchange = () => {
  attach([...$("#files").files]);
  $("#files").value = ""; // or choosing the same file again would be no change
  $("#message").focus();
};
document.onpaste = (event) => {
  const { files, types } = event.clipboardData;
  // Cells and paragraphs from an office program come with a picture of themselves.
  if (!files.length || (types.includes("text/html") && types.includes("text/plain"))) return;
  event.preventDefault();
  attach([...files]);
};
document.ondragover = (event) => {
  if (event.dataTransfer.types.includes("Files")) event.preventDefault();
};
document.ondrop = (event) => {
  if (!event.dataTransfer.files.length) return;
  event.preventDefault();
  attach([...event.dataTransfer.files]);
};
$("#message").onkeydown = (event) => {
  // Safari marks the Enter that ends a composition by its key code alone.
  if (event.key !== "Enter" || event.shiftKey || event.isComposing || event.keyCode === 229) return;
  event.preventDefault();
  if (!event.repeat) submitMessage(); // an Enter held on Stop goes on repeating here
};
document.onkeydown = (event) => {
  if (event.key === "Escape") running?.abort();
};
$("#key").oninput = () => remember("key", $("#key").value);
$("#key-form").onsubmit = (event) => {
  event.preventDefault();
  showError(null);
  connect();
};
$("#model").onchange = () => {
  wantsModel = $("#model").value;
  remember("model", wantsModel);
  pickCard();
  showControls();
};
$("#drafting").onchange = () => {
  wantsDrafts = $("#drafting").checked;
  remember("drafting", wantsDrafts);
};
$("#new-chat").onclick = () => {
  clearChat();
  $("#message").focus();
};

chat.onscroll = noticeScroll;
// A wheel's scroll is animated, and following the end would cancel it before it had moved.
chat.addEventListener("wheel", (event) => {
  if (event.deltaY < 0 && chat.scrollTop > 0) isFollowing = false;
}, { passive: true });
new ResizeObserver(() => keepingEnd()).observe(chat);

// The user may be back from restarting the server. Polling for that would fill its log.
window.onfocus = () => card && connect();
// The browser is about to cut the connection, which would look like the server's failure.
window.onbeforeunload = () => {
  running?.abort();
};
window.onpagehide = rememberChat;

connect();
sweepShelf().catch(() => {}); // a browser that refuses the shelf has nothing on it
