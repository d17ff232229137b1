// The playground. Whatever the model or the server says goes into the page as text, never as
// markup. The page also runs over plain http, so it uses nothing that needs a secure context.

const ALTERNATIVES = 5;
const NO_TOKEN_LIMIT = 2 ** 31 - 1; // A completion that gives no limit would get 16 tokens.
const SAVE_INTERVAL_MS = 1000; // A reply is saved this often while it streams.

const $ = (id) => document.getElementById(id);

function add(parent, tag, className, text = "") {
  const element = Object.assign(document.createElement(tag), { className, textContent: text });
  return parent.appendChild(element);
}

function randomId() {
  const bytes = crypto.getRandomValues(new Uint8Array(16));
  return Array.from(bytes, (byte) => byte.toString(16).padStart(2, "0")).join("");
}

// ---- Storage ------------------------------------------------------------------------------------
//
// localStorage holds the text of each conversation under a name of its own, and the state that a
// new tab starts from. sessionStorage holds what belongs to one tab: its state, the API key, and
// the token probabilities, which are large enough to crowd the text out of localStorage.

// Raise the version when the stored shapes change. Items of other versions are left untouched.
const STORAGE_PREFIX = "llama-harness/v1/";

/** JSON values in one of the browser's stores. Any access can throw if it is blocked or full. */
class Store {
  #storage;

  constructor(getStorage) {
    this.#storage = getStorage;
  }

  /** Return null if the value is missing or cannot be read. */
  read(name) {
    try {
      return JSON.parse(this.#storage().getItem(STORAGE_PREFIX + name));
    } catch {
      return null;
    }
  }

  readAll(namePrefix) {
    try {
      return Object.keys(this.#storage())
        .filter((key) => key.startsWith(STORAGE_PREFIX + namePrefix))
        .map((key) => this.read(key.slice(STORAGE_PREFIX.length)));
    } catch {
      return [];
    }
  }

  /** Return whether the value was stored. */
  write(name, value) {
    try {
      this.#storage().setItem(STORAGE_PREFIX + name, JSON.stringify(value));
      return true;
    } catch {
      return false;
    }
  }

  remove(name) {
    try {
      this.#storage().removeItem(STORAGE_PREFIX + name);
    } catch {
      // A blocked store holds nothing to remove.
    }
  }
}

const browserStore = new Store(() => localStorage);
const tabStore = new Store(() => sessionStorage);

function newConversation(mode, fields = {}) {
  const empty = { system: "", draft: "", turns: [], savedAt: 0, isUnsaved: false };
  return { id: randomId(), mode, ...empty, ...fields };
}

/** A turn counts as interrupted until its ending is known, so that a reload leaves it marked. */
function newTurn(prompt) {
  return { id: randomId(), prompt, reasoning: "", reply: "", ending: "interrupted" };
}

function isConversation(value) {
  const hasStrings = (object, names) => names.every((name) => typeof object?.[name] === "string");
  return (
    hasStrings(value, ["id", "mode", "system", "draft"]) &&
    Array.isArray(value.turns) &&
    value.turns.every((turn) => hasStrings(turn, ["id", "prompt", "reasoning", "reply"])) &&
    value.turns.every((turn) => turn.ending in ENDING_NOTES)
  );
}

const hasOutput = (turn) => Boolean(turn.reply || turn.reasoning);
const isUnanswered = (turn) => turn?.ending === "interrupted" && !hasOutput(turn);
const titleOf = ({ turns, draft, system }) =>
  turns[0]?.prompt || turns[0]?.reply || draft || system;
const isBlank = (conversation) => !conversation.turns.length && !titleOf(conversation);
const storedName = (id) => `conversation/${id}`;

/** Return the saved conversations of one mode, newest first. */
function savedConversations(mode) {
  return browserStore
    .readAll(storedName(""))
    .filter((it) => isConversation(it) && it.mode === mode && !isBlank(it))
    .sort((a, b) => b.savedAt - a.savedAt);
}

function saveConversation(conversation) {
  // If another tab has saved this conversation since this tab did, both versions are kept.
  const stored = browserStore.read(storedName(conversation.id));
  if (stored && stored.savedAt !== conversation.savedAt) conversation.id = randomId();

  if (isBlank(conversation)) {
    browserStore.remove(storedName(conversation.id));
    conversation.isUnsaved = false;
    return;
  }
  const saved = { ...conversation, savedAt: Date.now(), isUnsaved: false };
  if (browserStore.write(storedName(conversation.id), saved)) Object.assign(conversation, saved);
  else conversation.isUnsaved = true;
}

/** Save the tab's state. Its history entry survives a reload even if storage is blocked or full. */
function saveTab(tab) {
  const ids = { chat: tab.open.chat.id, completion: tab.open.completion.id };
  browserStore.write("latest", { mode: tab.mode, model: tab.model, settings: tab.settings, ids });
  const isStored = tabStore.write("tab", tab);
  try {
    if (!isStored) history.replaceState({ [STORAGE_PREFIX]: tab }, "");
    else if (history.state) history.replaceState(null, "");
  } catch {
    // Browsers limit how often the entry may change. The next save tries again.
  }
}

/** Return the state that this tab had before a reload, or else the latest that any tab saved. */
function loadTab() {
  const ownState = history.state?.[STORAGE_PREFIX] ?? tabStore.read("tab");
  const { mode, model, settings, open, ids } = ownState ?? browserStore.read("latest") ?? {};
  const conversationFor = (mode) => {
    const stored = open?.[mode] ?? browserStore.read(storedName(ids?.[mode]));
    return isConversation(stored) ? stored : newConversation(mode);
  };
  return {
    mode: mode === "completion" ? mode : "chat",
    model,
    settings: settings ?? {},
    open: { chat: conversationFor("chat"), completion: conversationFor("completion") },
  };
}

// ---- The API ------------------------------------------------------------------------------------

/** A failure whose message is written for the user of this page. */
class Failure extends Error {}

const FAILURES = {
  unreachable:
    "The server cannot be reached. Check that “harness serve” is still running and that " +
    "you are online, then try again.",
  connectionLost:
    "The connection to the server was lost. Check that “harness serve” is still running, " +
    "then try again.",
  intercepted:
    "Something other than the model's server answered, such as a proxy or a sign-in page. " +
    "Reload this page, sign in if you are asked to, and try again.",
  unreadable: "The server's answer could not be read. A proxy may have changed it. Try again.",
  keyMissing:
    "This server needs its API key. Enter the key that “harness serve” printed or was given.",
  keyWrong:
    "The server did not accept the key. Enter the one that “harness serve” printed or was " +
    "given when it last started.",
  busy: "The server is busy with other requests. Wait a moment, then try again.",
  tooLarge: "The text is too large to send. Send less, or press Clear to start again.",
  timedOut: "The request took too long, and the server or a proxy gave up on it. Try again.",
};

/** Explain an HTTP status, and the API's error object if the response held one. */
function explain(status, error) {
  if (status === 429) return FAILURES.busy;
  if (status === 413) return FAILURES.tooLarge;
  if ([408, 504].includes(status)) return FAILURES.timedOut;
  if (typeof error?.message === "string") return explainApiError(status, error);
  if (status < 500) return `${FAILURES.intercepted} (HTTP ${status})`;
  return (
    `The server is down or overloaded, or a proxy cannot reach it (HTTP ${status}). ` +
    "Check that “harness serve” is still running, then try again."
  );
}

function explainApiError(status, { message, code, param }) {
  if (code === "invalid_api_key") return apiKey ? FAILURES.keyWrong : FAILURES.keyMissing;
  if (code === "context_length_exceeded") {
    // The server's first sentence gives the sizes. The rest is advice for API clients.
    const [sizes] = message.split(". ");
    const { mode, turns } = running.conversation;
    return mode === "chat" && turns.length > 1
      ? `The conversation no longer fits the model's context. ${sizes}. Press Clear to start a ` +
          "new one; your message stays in the box."
      : `This text does not fit the model's context. ${sizes}. Send less of it.`;
  }
  const field = $("settings").elements.namedItem(param);
  if (field) {
    const label = field.labels[0].textContent.trim();
    return `The server does not accept the value of “${label}”. Change it or leave it blank.`;
  }
  return status >= 500
    ? `The server ran into an error. Its terminal may say more. It reported: ${message}`
    : `The server refused the request. It reported: ${message}`;
}

let apiKey = tabStore.read("key") ?? "";

function useKey(key) {
  apiKey = key.trim();
  tabStore.write("key", apiKey);
}

/** Take the key from the address that the server prints, and remove it from the address bar. */
function takeKeyFromAddress() {
  // A plus sign is part of the key, though in a query it would stand for a space.
  const key = new URLSearchParams(location.hash.slice(1).replaceAll("+", "%2B")).get("key");
  if (key === null) return;
  useKey(key);
  history.replaceState(history.state, "", location.pathname + location.search);
}

/** Return a successful response of the expected content type, or throw a Failure. */
async function call(path, expectedType, options = {}) {
  const headers = { "Content-Type": "application/json" };
  // A header is a string of bytes, and the server compares them with the key's UTF-8.
  const keyBytes = String.fromCharCode(...new TextEncoder().encode(apiKey));
  if (apiKey) headers.Authorization = `Bearer ${keyBytes}`;

  let response;
  try {
    response = await fetch(`v1/${path}`, { ...options, headers, redirect: "manual" });
  } catch {
    throw new Failure(FAILURES.unreachable);
  }
  if (response.type === "opaqueredirect") throw new Failure(FAILURES.intercepted);

  const isExpected = response.ok && response.headers.get("Content-Type")?.startsWith(expectedType);
  const error = isExpected ? null : (await response.json().catch(() => null))?.error;
  $("unlock").hidden = error?.code !== "invalid_api_key";
  if (!isExpected) throw new Failure(explain(response.status, error));
  return response;
}

/** Yield each chunk of a stream of server-sent events. Throw a Failure if it does not finish. */
async function* chunksOf(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let partialLine = "";
  while (true) {
    const { value, done } = await reader.read().catch(() => ({ done: true }));
    if (done) throw new Failure(FAILURES.connectionLost);
    const lines = (partialLine + value).split("\n");
    partialLine = lines.pop();
    for (const line of lines.filter((it) => it.startsWith("data:"))) {
      const data = line.slice("data:".length).trim();
      if (data === "[DONE]") return;
      const chunk = JSON.parse(data);
      if (chunk.error) throw new Failure(explain(500, chunk.error));
      yield chunk;
    }
  }
}

/** Expand \n, \t and \\ as the command line does. Any other backslash stays as typed. */
function expandEscapes(text) {
  return text.replace(/\\([nt\\])/g, (_, letter) => ({ n: "\n", t: "\t", "\\": "\\" })[letter]);
}

/** Return the JSON that asks for the reply to a conversation's last turn. */
function requestBody({ id, mode, system, turns }, { seed, stop, colours, ...numbers }) {
  const body = {
    model: $("models").value || undefined,
    stream: true,
    stream_options: { include_usage: true },
    prompt_cache_key: id,
    max_tokens: NO_TOKEN_LIMIT,
  };
  // A blank setting is not sent, so that the model's own applies.
  for (const [name, value] of Object.entries(numbers)) if (value) body[name] = Number(value);
  if (stop) body.stop = expandEscapes(stop);

  // Probabilities are asked for even with colours off, so that turning them on colours every reply.
  if (mode === "chat") {
    const messages = turns.flatMap(({ prompt, reply }) => [
      { role: "user", content: prompt },
      { role: "assistant", content: reply },
    ]);
    messages.pop(); // The server would continue a last message of the assistant's.
    if (system) messages.unshift({ role: "system", content: system });
    Object.assign(body, { messages, logprobs: true, top_logprobs: ALTERNATIVES });
  } else {
    Object.assign(body, { prompt: turns.at(-1).prompt, logprobs: ALTERNATIVES });
  }

  // The seed goes in as digits, because a JavaScript number would round one above 2 ** 53.
  const json = JSON.stringify(body);
  return seed ? `{"seed":${BigInt(seed)},${json.slice(1)}` : json;
}

/** Return either route's log-probabilities as tokens: { name, logprob, top: [[name, logprob]] }. */
function tokensOf(logprobs) {
  if (logprobs?.tokens) {
    return logprobs.tokens.map((name, index) => ({
      name,
      logprob: logprobs.token_logprobs[index],
      top: Object.entries(logprobs.top_logprobs[index]).sort((a, b) => b[1] - a[1]),
    }));
  }
  return (logprobs?.content ?? []).map((entry) => ({
    name: entry.token,
    logprob: entry.logprob,
    top: entry.top_logprobs.map((it) => [it.token, it.logprob]),
  }));
}

// ---- Matching tokens to text --------------------------------------------------------------------

// The server names a token that is not valid UTF-8 by its bytes, as in "bytes:\xe4\xbd".
const BYTES_NAME = /^bytes:((?:\\x[0-9a-f]{2})+)$/;

function bytesOf({ name }) {
  const escapes = name.match(BYTES_NAME)?.[1];
  if (!escapes) return new TextEncoder().encode(name);
  return escapes.match(/[0-9a-f]{2}/g).map((hex) => parseInt(hex, 16));
}

/**
 * Divides a reply's text into segments: { text, tokens }, where the tokens are those that hold a
 * byte of that text. A character can have several tokens, and a token can be in several segments.
 *
 * The text can lag behind the tokens. It also leaves some out: control tokens, the tags around
 * reasoning, the space beside those tags, and a stop string.
 */
class TokenAligner {
  #decoder = new TextDecoder("utf-8", { ignoreBOM: true });
  #partialTokens = []; // These hold the bytes of a character that is not complete yet.
  #unmatched = []; // These are the decoded segments that the text has not reached.

  addToken(token) {
    for (const byte of bytesOf(token)) {
      const startsCharacter = (byte & 0xc0) !== 0x80;
      if (startsCharacter) this.#endCharacter();
      if (this.#partialTokens.at(-1) !== token) this.#partialTokens.push(token);
      this.#addDecoded(this.#decoder.decode(Uint8Array.of(byte), { stream: true }));
    }
  }

  /**
   * Return the segments that `text` starts with. Text that ends inside a segment is left over,
   * unless it `isComplete`: more may follow and show that it belongs to a later token.
   */
  match(text, isComplete) {
    const segments = [];
    while (text) {
      if (!this.#unmatched.length && isComplete) this.#endCharacter();
      if (!this.#unmatched.length) break;

      const { text: whole, tokens } = this.#unmatched[0];
      const afterTag = whole.replace(/^.*[>\]]/s, "");
      const spellings = [whole, whole.trimStart(), afterTag.trimStart()].filter(Boolean);
      const spelling = spellings.find((it) => text.startsWith(it) || it.startsWith(text));
      if (spelling?.length > text.length && !isComplete) break;

      this.#unmatched.shift();
      if (!spelling) continue;
      segments.push({ text: text.slice(0, spelling.length), tokens });
      text = text.slice(spelling.length);
    }
    return { segments, leftOver: text };
  }

  /** The bytes of an unfinished character become U+FFFD, as they do in the server's text. */
  #endCharacter() {
    this.#addDecoded(this.#decoder.decode());
  }

  #addDecoded(text) {
    if (!text) return;
    const tokens = this.#partialTokens.splice(0);
    const last = this.#unmatched.at(-1);
    const hasSameTokens =
      last?.tokens.length === tokens.length && last.tokens.every((it, i) => it === tokens[i]);
    if (hasSameTokens) last.text += text;
    else this.#unmatched.push({ text, tokens });
  }
}

// ---- Showing a turn -----------------------------------------------------------------------------

// Each way in which a reply can end has a note, and advice that is shown on the last turn only.
const ENDING_NOTES = {
  finished: [],
  empty: ["The model ended its reply without an answer."],
  stopped: ["You stopped this reply."],
  interrupted: ["Cut short: this reply was interrupted.", "Press Retry to ask for it again."],
  maxTokens: ["Cut short by “Max tokens”.", "Raise that setting, then press Retry."],
  contextFull: [
    "Cut short: the model's context is full.",
    "Press Clear, or send a shorter prompt.",
  ],
};

const segmentTokens = new WeakMap(); // This maps each segment's element to its tokens.

class TurnView {
  element = Object.assign(document.createElement("div"), { className: "turn" });
  tokens = [];
  #aligner = new TokenAligner();
  #note;
  // Each of these text nodes ends its part of the output, and holds the text not yet matched.
  #reasoningTail = new Text();
  #replyTail = new Text();

  constructor(mode, prompt) {
    if (mode === "chat") {
      add(this.element, "p", "speaker", "You");
      add(this.element, "div", "text message", prompt).dir = "auto";
    }
    add(this.element, "p", "speaker", "Model");
    const output = add(this.element, "div", "output");
    Object.assign(output, { tabIndex: 0, dir: "auto", onkeydown: stepThroughTokens });
    add(output, "div", "reasoning").append(this.#reasoningTail);
    const reply = add(output, "div", "text reply");
    if (mode === "completion") add(reply, "b", "", prompt);
    reply.append(this.#replyTail);
    this.#note = add(this.element, "p", "note", "Waiting for the server…");
  }

  append(reasoning, reply, tokens) {
    for (const token of tokens) {
      this.tokens.push(token);
      this.#aligner.addToken(token);
    }
    if (reasoning || reply) this.#note.textContent = "";
    this.#reasoningTail.appendData(reasoning);
    this.#replyTail.appendData(reply);
    this.#matchTail(this.#reasoningTail, Boolean(reply)); // The reasoning ends as the reply begins.
    this.#matchTail(this.#replyTail, false);
  }

  end(ending) {
    this.#matchTail(this.#reasoningTail, true);
    this.#matchTail(this.#replyTail, true);
    const [note = "", advice] = ENDING_NOTES[ending];
    this.#note.textContent = note;
    if (advice) add(this.#note, "span", "advice", ` ${advice}`);
  }

  #matchTail(tail, isComplete) {
    const { segments, leftOver } = this.#aligner.match(tail.data, isComplete);
    for (const { text, tokens } of segments) {
      const element = add(tail.parentNode, "span", "token", text);
      const logprob = tokens.reduce((sum, token) => sum + token.logprob, 0);
      element.style.setProperty("--surprise", 1 - Math.exp(logprob));
      segmentTokens.set(element, tokens);
      tail.before(element);
    }
    tail.data = leftOver;
  }
}

function describeToken([name, logprob]) {
  const percent = 100 * Math.exp(logprob);
  const spelling = name.match(BYTES_NAME)?.[1] ?? JSON.stringify(name);
  return `${spelling}\u00a0${percent < 0.05 ? "<0.1" : percent.toFixed(1)}%`;
}

function showAlternatives(element) {
  if (!segmentTokens.has(element) || element.classList.contains("chosen")) return;
  document.querySelector(".chosen")?.classList.remove("chosen");
  element.classList.add("chosen");
  const lines = segmentTokens.get(element).map(({ name, logprob, top }) => {
    return `${describeToken([name, logprob])}  Likeliest: ${top.map(describeToken).join(", ")}`;
  });
  $("alternatives").textContent = lines.join("\n");
  $("alternatives").scrollTop = 0;
}

function stepThroughTokens(event) {
  if (event.altKey || event.ctrlKey || event.metaKey || event.shiftKey) return;
  const elements = [...event.currentTarget.querySelectorAll(".token")];
  const at = elements.findIndex((it) => it.classList.contains("chosen"));
  const last = elements.length - 1;
  const before = at < 0 ? last : Math.max(at - 1, 0);
  const index = { ArrowLeft: before, ArrowRight: Math.min(at + 1, last), Home: 0, End: last };
  const element = elements[index[event.key]];
  if (!element) return;
  event.preventDefault();
  showAlternatives(element);
  element.scrollIntoView({ block: "nearest" });
}

// ---- The page -----------------------------------------------------------------------------------

const tab = loadTab();
const current = () => tab.open[tab.mode];
const views = new WeakMap(); // This maps each turn to its TurnView.
const tokensByTurnId = new Map(Object.entries(tabStore.read("tokens") ?? {}));
let running = null; // This is { conversation, controller, done } while a reply is awaited.

function viewOf(mode, turn) {
  if (!views.has(turn)) {
    const view = new TurnView(mode, turn.prompt);
    const tokens = tokensByTurnId.get(turn.id);
    view.append(turn.reasoning, turn.reply, Array.isArray(tokens) ? tokens : []);
    view.end(turn.ending);
    views.set(turn, view);
  }
  return views.get(turn);
}

const unsavedConversations = () => Object.values(tab.open).filter((it) => it.isUnsaved);

function save(conversation) {
  saveConversation(conversation);
  saveTab(tab);
  $("unsaved").hidden = !unsavedConversations().length;
}

/** Return each setting as it was typed, by its name in the API. */
function readSettings() {
  return { ...Object.fromEntries(new FormData($("settings"))), colours: $("colours").checked };
}

function showSettings() {
  for (const field of $("settings").elements) {
    const property = field.type === "checkbox" ? "checked" : "value";
    field[property] = tab.settings[field.name] ?? field[property];
  }
  showColours();
}

function showColours() {
  $("log").classList.toggle("coloured", $("colours").checked);
}

function showSavedList() {
  const conversations = savedConversations(tab.mode);
  if (!conversations.some((it) => it.id === current().id)) conversations.unshift(current());
  const options = conversations.map((conversation) => {
    const [title] = titleOf(conversation).match(/^.{0,60}/su);
    return new Option(title || "New conversation", conversation.id);
  });
  $("saved").replaceChildren(...options);
  $("saved").value = current().id;
}

function showButtons() {
  const lastTurn = current().turns.at(-1);
  const focused = document.activeElement;
  $("send").disabled = Boolean(running);
  $("stop").disabled = !running;
  $("retry").disabled = Boolean(running) || !lastTurn || lastTurn.ending === "finished";
  $("log").ariaBusy = Boolean(running);
  if (focused?.disabled) $("prompt").focus(); // A disabled button would swallow the keyboard.
}

function scrollLogToEnd() {
  $("log").scrollTop = $("log").scrollHeight;
}

let isScrollPending = false;

/**
 * Call this before changing the log, to keep its end in view unless the user has scrolled up.
 * Measuring lays out the whole reply, so it is done once for each frame and not for each token.
 */
function followLog() {
  if (isScrollPending) return;
  isScrollPending = true;
  const { scrollTop, scrollHeight, clientHeight } = $("log");
  const wasAtEnd = scrollHeight - scrollTop - clientHeight < 40;
  requestAnimationFrame(() => {
    isScrollPending = false;
    if (wasAtEnd && $("log").scrollTop >= scrollTop) scrollLogToEnd();
  });
}

function showTurns() {
  const { mode, turns } = current();
  document.querySelector(".chosen")?.classList.remove("chosen");
  $("alternatives").textContent = "";
  $("log").replaceChildren(...turns.map((turn) => viewOf(mode, turn).element));
  scrollLogToEnd();
}

function showConversation() {
  const { mode, draft, system } = current();
  document.querySelector(`[name=mode][value=${mode}]`).checked = true;
  $("prompt").value = draft;
  $("system").value = system;
  $("system-field").hidden = mode !== "chat";
  $("speed").textContent = "";
  if ($("unlock").hidden) $("error").textContent = "";
  $("unsaved").hidden = !unsavedConversations().length;
  showTurns();
  showSavedList();
  showButtons();
}

function showFailure(error) {
  const isExplained = error instanceof Failure;
  if (!isExplained) console.error(error);
  followLog();
  $("error").textContent = isExplained ? error.message : FAILURES.unreadable;
  // The focus stays where it is if the user may be typing a message.
  if (!$("unlock").hidden && !$("prompt").value) $("key").select();
}

/** Remove a last turn that got no reply, and put its prompt back before any newer draft. */
function restoreUnansweredPrompt(conversation) {
  if (!isUnanswered(conversation.turns.at(-1))) return;
  const { prompt } = conversation.turns.pop();
  const { mode, draft } = conversation;
  if (mode === "completion" && draft.includes(prompt)) return; // It never left the box.
  conversation.draft = draft ? `${prompt}\n\n${draft}` : prompt;
}

function showSpeed(tokenCount, firstTokenTime) {
  const seconds = (performance.now() - firstTokenTime) / 1000;
  if (tokenCount < 2 || !seconds) return;
  $("speed").textContent = `${tokenCount} tokens, ${((tokenCount - 1) / seconds).toFixed(1)} tok/s`;
}

/** Stream the reply into the conversation's last turn, and return the name of its ending. */
async function streamReply(conversation, view, signal) {
  const turn = conversation.turns.at(-1);
  const settings = readSettings();
  const path = conversation.mode === "chat" ? "chat/completions" : "completions";
  const options = { method: "POST", body: requestBody(conversation, settings), signal };
  let finishReason, firstTokenTime;
  let tokenCount = 0;
  let lastSaveTime = -Infinity;

  for await (const chunk of chunksOf(await call(path, "text/event-stream", options))) {
    const [choice] = chunk.choices;
    if (!choice) {
      tokenCount = chunk.usage.completion_tokens;
      continue;
    }
    const reasoning = choice.delta?.reasoning_content ?? "";
    const reply = choice.delta?.content ?? choice.text ?? "";
    turn.reasoning += reasoning;
    turn.reply += reply;
    finishReason = choice.finish_reason;
    followLog();
    view.append(reasoning, reply, tokensOf(choice.logprobs));

    if ($("picker").hidden) $("model").textContent = chunk.model;
    firstTokenTime ??= performance.now();
    if (!finishReason) showSpeed(view.tokens.length, firstTokenTime);
    if (hasOutput(turn) && performance.now() - lastSaveTime > SAVE_INTERVAL_MS) {
      save(conversation);
      lastSaveTime = performance.now();
    }
  }
  if (finishReason !== "length") return turn.reply ? "finished" : "empty";
  // The API says "length" for both limits.
  return tokenCount === Number(settings.max_tokens) ? "maxTokens" : "contextFull";
}

/** Add a turn and get its reply. If none comes, the turn that it `replaces` is put back. */
async function runTurn(conversation, prompt, replaces, signal) {
  const turn = newTurn(prompt);
  const view = new TurnView(conversation.mode, prompt);
  views.set(turn, view);
  tokensByTurnId.set(turn.id, view.tokens);
  conversation.turns.push(turn);
  save(conversation);
  $("error").textContent = $("speed").textContent = "";
  showTurns();
  showSavedList();

  try {
    turn.ending = await streamReply(conversation, view, signal);
  } catch (error) {
    if (!signal.aborted) showFailure(error);
    else if (hasOutput(turn)) turn.ending = "stopped";
  }
  followLog();
  view.end(turn.ending);

  if (isUnanswered(turn)) {
    if (replaces) conversation.turns.splice(-1, 1, replaces);
    else restoreUnansweredPrompt(conversation);
    if (conversation === current()) {
      $("prompt").value = conversation.draft;
      showTurns();
    }
  }
  save(conversation);
  showSavedList();
}

function startTurn(prompt, replaces = null) {
  const conversation = current();
  const controller = new AbortController();
  const done = runTurn(conversation, prompt, replaces, controller.signal).finally(() => {
    controller.abort(); // After an unreadable chunk, the server would otherwise go on generating.
    running = null;
    showButtons();
  });
  running = { conversation, controller, done };
  showButtons();
}

function send() {
  const conversation = current();
  const prompt = $("prompt").value;
  const isChat = conversation.mode === "chat";
  if (running || (isChat && !prompt.trim()) || !$("settings").reportValidity()) return;
  // A completion's prompt stays in the box, to be changed and sent again.
  if (isChat) conversation.draft = $("prompt").value = "";
  startTurn(prompt);
}

function retry() {
  if (!$("settings").reportValidity()) return;
  const turn = current().turns.pop();
  startTurn(turn.prompt, turn);
}

async function stopCurrentReply() {
  if (running?.conversation !== current()) return;
  running.controller.abort();
  await running.done;
}

/** Return whether the current conversation is saved, or the user agrees to lose it. */
function mayLeave() {
  if (current().isUnsaved) save(current());
  const question = "This browser could not save the conversation. Discard it?";
  return !current().isUnsaved || confirm(question);
}

function openConversation(conversation) {
  restoreUnansweredPrompt(conversation);
  tab.open[conversation.mode] = conversation;
  saveTab(tab);
  showConversation();
}

/** Start a new conversation with the same draft and system prompt. The old one stays saved. */
async function clear() {
  await stopCurrentReply();
  if (!current().turns.length || !mayLeave()) return;
  const { mode, system, draft, isUnsaved } = current();
  const conversation = newConversation(mode, { system, draft });
  saveConversation(conversation);
  openConversation(conversation);
  const hint = "Cleared. Earlier conversations are listed under “Saved in this browser”.";
  if (!isUnsaved) add($("log"), "p", "hint", hint);
}

async function openSaved() {
  const id = $("saved").value;
  await stopCurrentReply();
  const chosen = savedConversations(tab.mode).find((it) => it.id === id);
  if (chosen && mayLeave()) openConversation(chosen);
  else showSavedList();
}

async function deleteCurrent() {
  if (!confirm("Delete this conversation from the browser? This cannot be undone.")) return;
  await stopCurrentReply();
  browserStore.remove(storedName(current().id));
  openConversation(newConversation(tab.mode));
}

/** Show the model's name, or a picker if the server has several that generate text. */
function showModels(models) {
  const names = models.filter(({ task }) => task === "generate").map(({ id }) => id);
  const options = names.map((name) => new Option(name, name, false, name === tab.model));
  $("models").replaceChildren(...options);
  $("picker").hidden = names.length < 2;
  $("model").textContent = names.length < 2 ? (names[0] ?? models[0].id) : "";
}

/** Ask the server for its models, and return whether it answered. */
async function connect() {
  try {
    const response = await call("models", "application/json");
    showModels((await response.json()).data);
    $("error").textContent = "";
    return true;
  } catch (error) {
    showFailure(error);
    return false;
  }
}

async function unlock() {
  useKey($("key").value);
  if (await connect()) $("prompt").focus();
}

/** Token probabilities are stored only while the page is away, so that text always has room. */
function saveBeforeLeaving() {
  if (running) save(running.conversation);
  const turns = Object.values(tab.open).flatMap((conversation) => conversation.turns);
  tabStore.write("tokens", Object.fromEntries(turns.map(({ id }) => [id, tokensByTurnId.get(id)])));
}

function addListeners() {
  const instead = (action) => (event) => {
    event.preventDefault();
    action();
  };
  $("ask").onsubmit = instead(send);
  $("unlock").onsubmit = instead(unlock);
  $("stop").onclick = () => running?.controller.abort();
  $("retry").onclick = retry;
  $("clear").onclick = clear;
  $("delete").onclick = deleteCurrent;
  $("saved").onchange = openSaved;
  $("models").onchange = () => {
    tab.model = $("models").value;
    saveTab(tab);
  };

  $("prompt").oninput = $("system").oninput = () => {
    Object.assign(current(), { draft: $("prompt").value, system: $("system").value });
    save(current());
  };
  $("prompt").onchange = $("system").onchange = showSavedList;
  $("settings").oninput = () => {
    tab.settings = readSettings();
    saveTab(tab);
    showColours();
  };
  $("modes").onchange = (event) => {
    tab.mode = event.target.value;
    saveTab(tab);
    showConversation();
  };

  $("prompt").onkeydown = (event) => {
    if (event.key === "Enter" && !event.shiftKey && !event.isComposing) instead(send)(event);
  };
  document.onkeydown = (event) => {
    if (event.key === "Escape" && !event.isComposing) running?.controller.abort();
  };
  // Unlike pointerover, pointermove does not fire when text scrolls under a resting pointer.
  $("log").onpointermove = $("log").onclick = (event) => showAlternatives(event.target);

  window.onstorage = (event) => {
    const hasFreedSpace = event.newValue === null;
    if (hasFreedSpace) unsavedConversations().forEach(save);
    showSavedList();
  };
  window.onpageshow = () => tabStore.remove("tokens");
  window.onpagehide = saveBeforeLeaving;
  window.onbeforeunload = (event) => {
    if (unsavedConversations().length) event.preventDefault();
  };
  window.onhashchange = () => {
    takeKeyFromAddress();
    saveTab(tab); // The new address has a history entry of its own.
    connect();
  };
}

function start() {
  takeKeyFromAddress();
  Object.values(tab.open).forEach(restoreUnansweredPrompt);
  // On a slow connection, the user can start typing before this script arrives.
  const typedEarly = $("prompt").value;
  current().draft += typedEarly;
  if (typedEarly) saveConversation(current());
  saveTab(tab);
  showSettings();
  showConversation();
  addListeners();
  connect();
}

start();
