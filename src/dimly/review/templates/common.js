// Elements, and calls to the server. Users' text only ever becomes text nodes, never markup.
const $ = (id) => document.getElementById(id);
const token = new URLSearchParams(location.search).get("token");
// It is made anew on each load, since a duplicated tab gets a copy of all that is stored.
const tab = crypto.randomUUID();
const address = (path, query) => path + "?" + new URLSearchParams({ ...query, token, tab, numbering: setup.numbering, reviewer: sessionStorage.reviewer ?? "" });
const counted = (n, word) => `${n.toLocaleString("en")} ${word}${n === 1 ? "" : "s"}`;
const MOST_LINES = 200;
const LOST = "The server has stopped, so nothing more is saved. Run dimly review again: earlier answers are kept.";
let view = "rows", isBusy = false, isOver = false, isStale = false;

function element(tag, properties, ...children) {
  const node = Object.assign(document.createElement(tag), properties);
  node.append(...children);
  return node;
}

function table([header, ...lines]) {
  const cell = (value) => element("td", { className: value.length > 32 ? "long" : "" }, value);
  return element("div", { className: "scroll" }, element("table", {},
    element("tr", {}, ...header.map((name) => element("th", { scope: "col" }, name))),
    ...lines.map((line) => element("tr", {}, ...line.map(cell)))));
}

const options = (labels) => labels.map((label) => element("option", { value: label }, label || "(skipped)"));
const note = (text) => element("p", { className: "note" }, text);
const tag = (text) => element("p", { className: "tag" }, text);
const pair = ([name, value]) => element("span", { className: "pair" }, element("span", {}, name), element("span", {}, value));
const picture = (row, column, alt) => element("img", { src: address("image/" + row, { column }), alt });

// The second click of a double click would land on whatever has taken the first one's place.
const once = (work) => (event) => event.detail < 2 && work();
const button = (text, work, ariaLabel = null) => element("button", { type: "button", ariaLabel, onclick: once(work) }, text);
const submitted = (work) => (event) => { event.preventDefault(); work(); };

// Only new content is drawn, so that a refit does not take away the focus or a selection.
function fill(id, content, draw) {
  const node = $(id), shown = JSON.stringify(content), hadFocus = node.contains(document.activeElement);
  if (node.shown === shown) return;
  const label = document.activeElement.ariaLabel;
  node.shown = shown;
  node.replaceChildren(...draw(content));
  if (hadFocus) ([...node.querySelectorAll("[aria-label]")].find((one) => one.ariaLabel === label) ?? $(view)).focus();
}

function complain(text) {
  $("problem").textContent = text;
  $("problem").hidden = !text;
}

const reporting = (work) => () => work().catch((error) => complain(error.message));

async function call(path, body, query) {
  const response = await fetch(address(path, query), body && { method: "POST", body: JSON.stringify(body) }).catch(() => null);
  if (!response || response.status === 403) throw new Error(LOST);
  const content = await response.json().catch(() => ({ error: `The server could not do that (${response.status}). Its terminal says why.` }));
  if (!response.ok) throw Object.assign(new Error(content.error), { isClash: response.status === 409 });
  return content;
}
