// Users' text only ever becomes text nodes, never markup.
const $ = (id) => document.getElementById(id);
const token = new URLSearchParams(location.search).get("token");
const address = (path, query) => path + "?" + new URLSearchParams({ ...query, token, tab });
const percent = (share) => Math.round(100 * share) + "%";
const counted = (n, word) => `${n.toLocaleString("en")} ${word}${n === 1 ? "" : "s"}`;
const MOST_LINES = 200;
const LOST = "The server has stopped, so nothing more is saved. Run dimly review again: earlier answers are kept.";
// What this tab keeps over a reload: its name, and what it can undo.
const tab = (sessionStorage.tab ??= crypto.randomUUID());
const steps = JSON.parse(sessionStorage[token] ?? "[]");
let view = "rows", isBusy = false, isOver = false, isStale = false;

function element(tag, properties, ...children) {
  const node = Object.assign(document.createElement(tag), properties);
  node.append(...children);
  return node;
}

function table([header, ...lines]) {
  const cell = (value) => element("td", { className: value.length > 32 ? "long" : "" }, value);
  return element("table", {},
    element("tr", {}, ...header.map((name) => element("th", {}, name))),
    ...lines.map((line) => element("tr", {}, ...line.map(cell))));
}

const options = (labels) => labels.map((label) => element("option", { value: label }, label || "(skipped)"));
const note = (text) => element("p", { className: "note" }, text);
const pair = (name, value) => element("span", { className: "pair" }, element("span", {}, name), element("span", {}, value));

function complain(text) {
  $("problem").textContent = text;
  $("problem").hidden = !text;
}

async function call(path, body) {
  let response;
  try {
    response = await fetch(address(path), body && { method: "POST", body: JSON.stringify(body) });
  } catch {
    response = null;
  }
  if (!response || response.status === 403) {
    throw new Error(LOST);
  }
  const content = await response.json();
  if (!response.ok) throw Object.assign(new Error(content.error), { isClash: response.status === 409 });
  return content;
}

// One change at a time, so that a key pressed twice cannot answer a row that was never seen.
async function change(work) {
  if (isBusy) return;
  isBusy = true;
  try {
    await work();
    complain("");
  } catch (error) {
    if (error.isClash) await refresh();
    complain(error.message);
  } finally {
    isStale ? location.reload() : (isBusy = false);
  }
}

// A step is forgotten only once the server has taken it back.
function remember(step) {
  step ? steps.push(step) : steps.pop();
  sessionStorage[token] = JSON.stringify(steps.slice(-MOST_LINES));
}

function undo() {
  if (!steps.length) return;
  change(async () => {
    const { path, body, said, asked } = steps.at(-1);
    try {
      await call(path, body);
    } catch (error) {
      if (error.isClash) remember(null);
      throw error;
    }
    remember(null);
    $("saved").textContent = said;
    await refresh();
    if (asked) showQuestion(asked);
  });
}

// The second click of a double click would land on whatever has taken the first one's place.
const once = (work) => (event) => event.detail < 2 && work();
