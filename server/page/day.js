// ---- The view of the day: what runs now, and each model's plots. Names only ever become text.

const DAY_REFRESH_MS = 2000;
const HOUR = 3600;
const BAR_SHARE = 0.8; // of its step's width

// `value` gives a bar's height from a step's work, and `whole` that of a paler bar behind it.
const PLOTS = [
  {
    name: "Speed",
    value: (work) => work.tokens_per_second,
    caption: (work) => [figure(work.tokens_per_second, 1), "tokens per second"],
  },
  {
    name: "Acceptance",
    value: (work) => work.acceptance_length,
    caption: (work) => [figure(work.acceptance_length, 2), "acceptance length"],
  },
  {
    name: "Cache",
    value: (work) => work.cached_tokens,
    whole: (work) => work.prompt_tokens,
    caption: ({ cached_tokens, prompt_tokens, saved_seconds }) => [
      count(cached_tokens),
      `of ${count(prompt_tokens)} prompt tokens were cached` +
        (saved_seconds >= 1 ? `, which saved about ${duration(saved_seconds)}` : ""),
    ],
  },
];

let watchingDay = null; // an AbortController, while the view is shown
let drawnDay = null; // what the plots show, as JSON

const withText = (tag, textContent) => Object.assign(document.createElement(tag), { textContent });
const counted = (value, thing) => `${count(value)} ${thing}${value === 1 ? "" : "s"}`;
const compact = (value) => value.toLocaleString("en", { notation: "compact" });
const clock = (seconds) => new Date(1000 * seconds).toLocaleTimeString([], { timeStyle: "short" });
const size = (bytes) => (bytes < 1e9 ? `${Math.round(bytes / 1e6)} MB` : `${figure(bytes / 1e9, 1)} GB`);

function duration(seconds) {
  if (seconds < 120) return `${Math.round(seconds)} s`;
  return seconds < 2 * HOUR ? `${Math.round(seconds / 60)} min` : `${figure(seconds / HOUR, 1)} h`;
}

function showDay(isShown) {
  $("#day").hidden = !isShown;
  $("#show-day").setAttribute("aria-pressed", isShown);
  watchingDay?.abort();
  watchingDay = isShown ? new AbortController() : null;
  if (isShown) watchStatus(watchingDay.signal, DAY_REFRESH_MS, drawDay);
}

function drawDay(status, error) {
  $("#now").replaceChildren(...(status ? nowItems(status) : [withText("li", error.message)]));
  if (!status) return;
  const { models, step_seconds } = status.today;
  const span = spanOf(status.today);
  // Drawing the same again would close a bar's tooltip.
  const wanted = JSON.stringify([models, span]);
  if (wanted === drawnDay) return;
  drawnDay = wanted;
  const days = models.map((model) => modelsDay(model, span, step_seconds));
  if (!days.length) days.push(withText("p", "No request has ended today."));
  $("#models-days").replaceChildren(...days);
}

function nowItems({ models, loading, awaiting_load, memory, requests }) {
  const names = models.map(({ name }) => name).join(", ");
  const budget = memory.budget_bytes ? ` of ${size(memory.budget_bytes)}` : "";
  const cached = `${size(memory.cache_bytes)} of it for cached prompts`;
  const lines = [
    names ? `Loaded: ${names}` : "No model is loaded",
    loading,
    `Memory: ${size(memory.active_bytes)}${budget} in use, ${cached}`,
    awaiting_load && `Requests that wait for a load: ${awaiting_load}`,
    !awaiting_load && !requests.length && "No reply is running",
  ];
  return [...lines.filter(Boolean).map((line) => withText("li", line)), ...requests.map(requestItem)];
}

function requestItem({ model, state, seconds, read_tokens, tokens_to_read, work }) {
  const doing = {
    waiting: "a request waits in the queue",
    reading: `reading a prompt, ${count(read_tokens)} of ${counted(tokens_to_read, "token")}`,
    writing: `writing a reply, ${counted(work.generated_tokens, "token")}`,
  };
  const item = withText("li", `${model}: ${doing[state]} after ${duration(seconds)}`);
  if (state === "reading") {
    item.append(Object.assign(withText("progress"), { max: tokens_to_read, value: read_tokens }));
  }
  return item;
}

// The plots' time: whole hours, from before the first request until after now.
function spanOf({ models, now }) {
  const first = Math.min(now, ...models.map(({ series }) => series[0].at));
  const start = new Date(1000 * first).setMinutes(0, 0, 0) / 1000;
  return { start, seconds: HOUR * (Math.floor((now - start) / HOUR) + 1) };
}

function modelsDay({ name, totals, series }, span, stepSeconds) {
  const day = fromTemplate("#models-day");
  $("h2", day).textContent = `Today: ${name}`;
  $(".totals", day).textContent = [
    counted(totals.requests, "request"),
    `${counted(totals.generated_tokens, "token")} written`,
    `${count(totals.accepted_tokens)} of them drafted`,
  ].join(" · ");
  day.append(...PLOTS.map((plot) => plotOf(plot, totals, series, span, stepSeconds)));
  return day;
}

function plotOf({ name, value, whole, caption }, totals, series, span, stepSeconds) {
  const plot = fromTemplate("#plot");
  const top = roundedUp(Math.max(...series.map(({ work }) => (whole ?? value)(work))));
  const bar = ({ at, work }, height, className) => {
    const title = `${clock(at)}: ${caption(work).join(" ")}`;
    const drawn = Object.assign(withText("div"), { title, className });
    drawn.style.left = `${(100 * (at - span.start)) / span.seconds}%`;
    drawn.style.width = `${(100 * BAR_SHARE * stepSeconds) / span.seconds}%`;
    drawn.style.height = `${(100 * height(work)) / top}%`;
    return drawn;
  };
  const bars = $(".bars", plot);
  if (whole) bars.append(...series.map((step) => bar(step, whole, "whole")));
  bars.append(...series.map((step) => bar(step, value, "")));
  bars.setAttribute("aria-label", `${name} through the day`);
  [$("b", plot).textContent, $("figcaption span", plot).textContent] = caption(totals);
  const [highest, middle] = $(".scale", plot).children;
  [highest.textContent, middle.textContent] = [compact(top), compact(top / 2)];
  const times = [0, 0.5, 1].map((share) => clock(span.start + share * span.seconds));
  $(".times", plot).append(...times.map((time) => withText("span", time)));
  return plot;
}

// To a number that is round, and whose half is too.
function roundedUp(value) {
  const unit = 10 ** Math.floor(Math.log10(value || 1));
  return unit * [1, 2, 3, 4, 6, 8, 10].find((digit) => digit * unit >= value);
}

$("#show-day").onclick = () => showDay(!watchingDay);
$("#new-chat").addEventListener("click", () => showDay(false), { capture: true });
