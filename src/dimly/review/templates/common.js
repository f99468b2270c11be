// Helpers for building elements and calling the server. Users' text only ever becomes text nodes, never markup.
const $ = (id) => document.getElementById(id);
const token = new URLSearchParams(location.search).get("token");
// This tab's id. It is new on each load, since a duplicated tab would get a copy of a stored one.
const tab = crypto.randomUUID();
// Return the URL of a route, with the token and this tab's details in its query.
const urlFor = (path, query) => path + "?" + new URLSearchParams({ ...query, token, tab, numbering: setup.numbering, reviewer: sessionStorage.reviewer ?? "" });
const counted = (n, word) => `${n.toLocaleString("en")} ${word}${n === 1 ? "" : "s"}`;
// The most classes to list, and the most undo steps to store.
const MAX_ITEMS = 200;
const SERVER_STOPPED = "The server has stopped, so nothing more is saved. Run dimly review again: earlier answers are kept.";
// The current view, and whether a change is running, the review has finished, or the page needs a reload.
let view = "rows", isBusy = false, isFinished = false, isStale = false;

function element(tag, properties, ...children) {
  const node = Object.assign(document.createElement(tag), properties);
  node.append(...children);
  return node;
}

// Return a scrollable table from lines of strings, the header first.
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
const picture = (row, column, alt) => element("img", { src: urlFor("image/" + row, { column }), alt });

// Return a click handler that ignores a double click's second click, which would land on whatever was drawn next.
const onSingleClick = (work) => (event) => event.detail < 2 && work();
const button = (text, work, ariaLabel = null) => element("button", { type: "button", ariaLabel, onclick: onSingleClick(work) }, text);
const onSubmit = (work) => (event) => { event.preventDefault(); work(); };

// Redraw an element only if its content has changed, so that a refit does not take away the focus or a selection.
function redrawIfChanged(id, content, draw) {
  const node = $(id), shown = JSON.stringify(content), hadFocus = node.contains(document.activeElement);
  if (node.shown === shown) return;
  const label = document.activeElement.ariaLabel;
  node.shown = shown;
  node.replaceChildren(...draw(content));
  if (hadFocus) ([...node.querySelectorAll("[aria-label]")].find((control) => control.ariaLabel === label) ?? $(view)).focus();
}

// Show an error message, or hide it if the text is empty.
function showError(text) {
  $("problem").textContent = text;
  $("problem").hidden = !text;
}

// Wrap an async function so that its errors are shown on the page.
const showingErrors = (work) => () => work().catch((error) => showError(error.message));

// Send a request, as a POST if it has a body, and return its JSON. An error has `isClash` set for a conflict (409).
async function callServer(path, body, query) {
  const response = await fetch(urlFor(path, query), body && { method: "POST", body: JSON.stringify(body) }).catch(() => null);
  if (!response || response.status === 403) throw new Error(SERVER_STOPPED);
  const content = await response.json().catch(() => ({ error: `The server could not do that (${response.status}). See its terminal for the cause.` }));
  if (!response.ok) throw Object.assign(new Error(content.error), { isClash: response.status === 409 });
  return content;
}
