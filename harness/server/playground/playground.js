// Whatever the model or the server says goes into the page as text, never as markup.
const $ = (id) => document.getElementById(id);
const ALTERNATIVES = 5;
const entries = new WeakMap(); // for each token's element, its log-probabilities
let turns = [];
let running = null; // an AbortController

function add(parent, tag, className, text = "") {
  return parent.appendChild(Object.assign(document.createElement(tag), { className, textContent: text }));
}

async function call(path, options = {}) {
  const headers = { "Content-Type": "application/json" };
  if ($("key").value) headers.Authorization = `Bearer ${$("key").value}`;
  const response = await fetch(`v1/${path}`, { ...options, headers });
  $("unlock").hidden = response.status !== 401;
  if (response.status === 401) $("key").focus();
  if (!response.ok) throw new Error((await response.json()).error.message);
  return response;
}

async function* events(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  for (let held = "", part; !(part = await reader.read()).done; ) {
    const blocks = (held + part.value).split("\n\n");
    held = blocks.pop();
    for (const data of blocks.map((block) => block.slice("data: ".length))) {
      if (data === "[DONE]") return;
      const chunk = JSON.parse(data);
      if (chunk.error) throw new Error(chunk.error.message);
      yield chunk;
    }
  }
  throw new Error("The connection closed before the reply ended.");
}

function request(chatting, text) {
  const body = { stream: true, stream_options: { include_usage: true }, stop: $("stop-text").value };
  for (const [name, value] of new FormData($("settings"))) if (value) body[name] = Number(value);
  const colours = $("colours").checked;
  if (!chatting) return { ...body, prompt: text, logprobs: colours ? ALTERNATIVES : null };
  const system = $("system").value ? [{ role: "system", content: $("system").value }] : [];
  const messages = [...system, ...turns, { role: "user", content: text }];
  return { ...body, messages, logprobs: colours, top_logprobs: colours ? ALTERNATIVES : null };
}

// Either route's log-probabilities, as { token, logprob, top: [[token, logprob], ...] }.
function scored(logprobs) {
  if (!logprobs?.tokens)
    return (logprobs?.content ?? []).map((it) => ({ ...it, top: it.top_logprobs.map((top) => [top.token, top.logprob]) }));
  return logprobs.tokens.map((token, i) => ({
    token,
    logprob: logprobs.token_logprobs[i],
    top: Object.entries(logprobs.top_logprobs[i]).sort((a, b) => b[1] - a[1]),
  }));
}

// Text can lag behind its tokens, or differ from them, so each token takes only what it spells.
function write(parent, text, waiting) {
  while (text && waiting.length) {
    const entry = waiting.shift();
    const spelling = [entry.token, entry.token.trimStart()].find((it) => it && text.startsWith(it));
    const isFragment = entry.token.includes("\ufffd") && text.codePointAt(0) > 127;
    const own = spelling ?? (isFragment ? [...text][0] : "");
    if (!own) continue;
    const token = add(parent, "span", "token", own);
    token.style.setProperty("--surprise", 1 - Math.exp(entry.logprob));
    entries.set(token, entry);
    text = text.slice(own.length);
  }
  parent.append(text);
}

function choose(token) {
  if (!entries.has(token)) return;
  document.querySelector(".chosen")?.classList.remove("chosen");
  token.classList.add("chosen");
  const entry = entries.get(token);
  const chance = ([text, logprob]) => `${JSON.stringify(text)} ${(100 * Math.exp(logprob)).toFixed(1)}%`;
  $("alternatives").textContent = `${chance([entry.token, entry.logprob])}\nLikeliest: ${entry.top.map(chance).join(", ")}`;
}

function stepThroughTokens(event) {
  const step = { ArrowLeft: -1, ArrowRight: 1 }[event.key];
  if (!step) return;
  const tokens = [...event.currentTarget.querySelectorAll(".token")];
  choose(tokens[tokens.findIndex((it) => it.classList.contains("chosen")) + step]);
  event.preventDefault();
}

async function follow(response, reasoning, reply) {
  const waiting = [];
  let first, count = 0;
  for await (const { choices: [choice], usage } of events(response)) {
    const fresh = scored(choice?.logprobs), log = $("log");
    const atEnd = log.scrollHeight - log.scrollTop - log.clientHeight < 40;
    waiting.push(...fresh);
    write(reasoning, choice?.delta?.reasoning_content ?? "", waiting);
    write(reply, choice?.delta?.content ?? choice?.text ?? "", waiting);
    if (atEnd) log.scrollTop = log.scrollHeight;
    count = usage?.completion_tokens ?? count + (fresh.length || 1);
    first ??= performance.now();
    const seconds = (performance.now() - first) / 1000;
    if (seconds) $("speed").textContent = `${count} tokens, ${((count - 1) / seconds).toFixed(1)} tok/s`;
  }
}

async function ask() {
  const chatting = document.querySelector("[name=mode]:checked").value === "chat", text = $("prompt").value;
  if (running || (chatting && !text.trim()) || !$("settings").reportValidity()) return;
  const body = JSON.stringify(request(chatting, text)), history = turns;
  running = new AbortController();
  [$("error").textContent, $("stop").disabled] = ["", false];
  let reply;
  try {
    const response = await call(chatting ? "chat/completions" : "completions", { method: "POST", body, signal: running.signal });
    if (chatting) {
      $("prompt").value = "";
      add($("log"), "p", "speaker", "You");
      add($("log"), "div", "text", text);
    }
    add($("log"), "p", "speaker", "Model");
    const reasoning = add($("log"), "div", "reasoning");
    reply = Object.assign(add($("log"), "div", "text reply"), { tabIndex: 0, onkeydown: stepThroughTokens });
    if (!chatting) add(reply, "b", "", text);
    $("log").scrollTop = $("log").scrollHeight;
    await follow(response, reasoning, reply);
  } catch (error) {
    if (error.name !== "AbortError") $("error").textContent = error.message;
  }
  if (chatting && reply) history.push({ role: "user", content: text }, { role: "assistant", content: reply.textContent });
  if (document.activeElement === $("stop")) $("prompt").focus();
  [running, $("stop").disabled] = [null, true];
}

async function connect() {
  try {
    $("model").textContent = (await (await call("models")).json()).data[0].id;
    $("error").textContent = "";
    $("prompt").focus();
  } catch (error) {
    if ($("key").value || $("unlock").hidden) $("error").textContent = error.message;
  }
}

const instead = (action) => (event) => (event.preventDefault(), action());
$("ask").onsubmit = instead(ask);
$("unlock").onsubmit = instead(connect);
$("stop").onclick = () => running?.abort();
$("clear").onclick = $("modes").onchange = () => {
  running?.abort();
  turns = [];
  for (const id of ["log", "alternatives", "speed", "error"]) $(id).replaceChildren();
};
$("prompt").onkeydown = (event) => {
  if (event.key === "Enter" && !event.shiftKey && !event.isComposing) instead(ask)(event);
};
document.onkeydown = (event) => void (event.key === "Escape" && running?.abort());
$("log").onpointerover = $("log").onclick = (event) => choose(event.target);
connect();
