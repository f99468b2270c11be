"use strict";
// Users' text only ever becomes text nodes, never markup.
const $ = (id) => document.getElementById(id);
const token = new URLSearchParams(location.search).get("token");
const address = (path, query) => path + "?" + new URLSearchParams({ ...query, token });
const percent = (share) => Math.round(100 * share) + "%";
const counted = (n, word) => `${n.toLocaleString("en")} ${word}${n === 1 ? "" : "s"}`;
const MOST_LINES = 200;
const steps = [];
// With several labels a row, `setup.empty` is the answer for none, and keys tick labels until Enter saves them.
let ticked = new Set(), question = null, view = "rows", isBusy = false, isOver = false, given = [], shownTables = "";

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
    throw new Error("The server has stopped, so nothing more is saved. Run dimly review again: earlier answers are kept.");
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
    isBusy = false;
  }
}

// The rows

function showQuestion(next) {
  question = next;
  $("search").value = "";
  ticked = new Set(setup.empty ? (question?.suggestion ?? "").split("|").filter((label) => label && label !== setup.empty) : []);
  $("confirm").hidden = !(question && setup.empty);
  $("controls").hidden = $("skip").hidden = !question;
  $("about").textContent = !question ? "Done" : `Row ${question.id} · ${question.random ? "drawn at random" : question.why || "picked"}`;
  $("fields").replaceChildren(...(question ? question.fields.map(field) : ["Every row has an answer. Finish, to refit."]).filter(Boolean));
  $("hints").replaceChildren(...(!question ? [] : question.random
    ? [note("This row measures accuracy, so the votes and the suggestion are hidden.")]
    : question.said.map(([source, words]) => pair(source, words))));
  showClasses();
}

function field({ name, value, kind }) {
  if (kind === "image") return element("img", { src: address("image/" + question.row, { column: name }), alt: value || name });
  return value && (kind === "text" ? element("p", { className: "text", title: name }, value) : pair(name, value));
}

function matching() {
  const wanted = $("search").value.trim().toLowerCase(), plain = (label) => label.toLowerCase().replaceAll("_", " ");
  const rank = (label) => (plain(label) === plain(wanted) ? 0 : plain(label).startsWith(plain(wanted)) ? 1 : 2);
  const found = setup.classes.filter((label) => plain(wanted).split(" ").every((word) => plain(label).includes(word)));
  // A few classes keep their keys. Among many, the suggestion comes first.
  const first = (label) => setup.classes.length > 9 && label === question?.suggestion;
  return wanted ? found.sort((a, b) => rank(a) - rank(b)) : [...found.filter(first), ...found.filter((label) => !first(label))];
}

const proposed = () => ($("search").value.trim() ? matching()[0] : !setup.empty && question?.suggestion);

const confirmTicked = () => answer([...ticked].join("|") || setup.empty);

function choose(label) {
  if (!setup.empty) return answer(label);
  if (label === setup.empty) ticked.clear();
  else if (!ticked.delete(label)) ticked.add(label);
  $("search").value = "";
  document.activeElement.blur();
  showClasses();
}

function showClasses() {
  const isSearching = Boolean($("search").value), offer = proposed();
  $("classes").replaceChildren(...matching().slice(0, MOST_LINES).map((label, i) => element("button",
    { className: label === offer || ticked.has(label) ? "chosen" : "", onclick: () => choose(label) },
    ...(i < 9 && !isSearching ? [element("kbd", {}, i + 1)] : []),
    ...(label === offer ? [element("kbd", {}, "Enter")] : []), (ticked.has(label) ? "✓ " : "") + label)));
}

function answer(label) {
  if (!question) return;
  const asked = question;
  change(async () => {
    const reply = await call("answer", { row: asked.row, answer: label, random: asked.random });
    steps.push({ asked, label });
    $("saved").textContent = label ? `Saved: row ${asked.id} is ${label}.` : `Skipped row ${asked.id}.`;
    document.activeElement.blur();
    showQuestion(reply.question);
    showStatus(reply.status);
  });
}

function undo() {
  if (!steps.length) return;
  change(async () => {
    const { asked, label } = steps.pop();
    showStatus((await call("answer", { row: asked.row, answer: null, before: label })).status);
    $("saved").textContent = `Took back the answer for row ${asked.id}.`;
    showQuestion(asked);
  });
}

document.addEventListener("keydown", (event) => {
  if (view !== "rows" || isOver || event.ctrlKey || event.metaKey || event.altKey || event.repeat) return;
  const key = event.key.toLowerCase(), isTyping = event.target === $("search");
  if (key === "enter" && event.target.tagName === "BUTTON") return;
  if (key === "enter") proposed() ? choose(proposed()) : setup.empty && !isTyping && confirmTicked();
  else if (key === "escape") { $("search").value = ""; $("search").blur(); showClasses(); }
  else if (isTyping) return;
  else if (key === "/") $("search").focus();
  else if (key === "s") answer("");
  else if (key === "u") undo();
  else if (/^[1-9]$/.test(key) && matching()[key - 1]) choose(matching()[key - 1]);
  else return;
  event.preventDefault();
});

// The panel

function showStatus(status) {
  const { accuracy = {}, outlook } = status.figures ?? {}, labels = accuracy.labels, majority = accuracy["majority vote"];
  $("range").hidden = !labels;
  if (labels) {
    const span = `${percent(labels.lower)} to ${percent(labels.upper)}`;
    // From a few checks, the estimate by itself would mislead.
    const isWide = labels.upper - labels.lower > 0.15 || labels.accuracy >= 0.995;
    $("accuracy").replaceChildren(...(isWide ? [span] : [percent(labels.accuracy), element("small", {}, span)]));
    Object.assign($("interval").style, { left: percent(labels.lower), width: percent(labels.upper - labels.lower) });
    $("estimate").style.left = percent(labels.accuracy);
  } else $("accuracy").textContent = "Unknown";
  $("basis").textContent = !labels ? "The rows that are drawn at random will measure it."
    : `Measured on ${counted(labels.n, "drawn row")}.` + (majority ? ` The majority vote gets ${percent(majority.accuracy)}.` : "");
  $("known").textContent = labels ? status.figures.sentences.join(" ") : "";
  $("outlook").textContent = !outlook ? "Working it out…" : !outlook.answers ? "Every row has been checked."
    : `Another ${counted(outlook.answers, "answer")} should correct about ${counted(outlook.corrected, "label")} ` +
      `(${(100 * outlook.gain).toFixed(1)} points), besides what the model learns, and give the accuracy to within ` +
      `${Math.round(100 * outlook.margin)} points.`;
  $("progress").textContent = `${counted(status.answered, "answer")} so far. ` + (status.refitting ? "Refitting…" : "Up to date.");
  if (status.figures) showSources(status.figures);
  if (status.error) complain(status.error);
  $("desk").hidden = $("finish").parentNode.hidden = status.finishing;
  $("result").hidden = !status.finishing;
  isOver = Boolean(status.lines);
  const lines = isOver ? [...status.lines, `Every file in ${status.folder} is up to date. Open report.html there for the details.`] : [];
  $("result").replaceChildren(element("p", { className: "tag" }, isOver ? "Finished" : "Fitting with every answer…"),
    ...lines.map((line, i) => element("p", { className: i ? "" : "lead" }, line)));
}

// The rules and voters

function showSources({ rules, voters, spare }) {
  if (shownTables === (shownTables = JSON.stringify([rules, voters, spare]))) return;
  const part = (title, lines) => (lines.length ? [element("h2", {}, title), element("div", { className: "scroll" }, table(lines))] : []);
  $("tables").replaceChildren(...part("Rules", rules), ...part("Voters", voters), note(rules.length + voters.length ? spare : "There are no rules or voters yet."));
}

const keyword = () => ({ label: $("meaning").value, phrase: $("phrase").value });

async function preview() {
  const asked = keyword(), found = asked.phrase.trim() && await call("preview", asked);
  if (JSON.stringify(asked) !== JSON.stringify(keyword())) return;
  $("keep").disabled = !found?.rows;
  if (!found?.rows) return $("preview").replaceChildren(found ? note("No text holds it. Phrases match whole words.") : "");
  const record = found.checked ? `It is right on ${found.right} of the ${counted(found.checked, "checked row")} among them.` : "None of them has been checked.";
  $("preview").replaceChildren(
    element("p", {}, `It covers ${counted(found.rows, "row")} (${percent(found.share)}), of which ${found.new} have no evidence yet. ${record}`),
    table([["For example", "Checked as"], ...found.examples]));
}

function keep(event) {
  event.preventDefault();
  if ($("keep").disabled) return;
  change(async () => {
    const kept = keyword();
    showStatus(await call("keep", kept));
    $("phrase").value = "";
    $("keep").disabled = true;
    $("preview").replaceChildren(note(`Kept “${kept.phrase}” for ${kept.label}. It joins the table after the next refit.`));
  });
}

// The answers so far

const options = (labels) => labels.map((label) => element("option", { value: label }, label || "(skipped)"));

function showAnswers() {
  const wanted = $("filter").value.toLowerCase();
  const found = given.filter((one) => [one.id, one.text, one.answer].join(" ").toLowerCase().includes(wanted));
  const correct = (one, label) => change(async () => {
    await call("answer", { row: one.row, answer: label, before: one.answer });
    for (const step of steps) if (step.asked.row === one.row) step.label = label;
    await refresh();
  });
  const line = (one) => {
    const properties = { ariaLabel: `Answer for row ${one.id}`, onchange: () => correct(one, choice.value) };
    const choice = setup.empty ? element("input", properties) : element("select", properties, ...options([...setup.classes, ""]));
    choice.value = one.answer;
    return [one.id, one.text, choice, one.random ? "random" : "picked", element("button", { onclick: () => correct(one, null) }, "Remove")];
  };
  $("given").replaceChildren(found.length ? table([["Row", "", "Answer", "Asked as", ""], ...found.slice(0, MOST_LINES).map(line)]) : note("No answers."),
    found.length > MOST_LINES ? note(`The newest ${MOST_LINES} of ${found.length}. Search to find the others.`) : "");
}

async function refresh() {
  const reply = await call("next");
  showQuestion(reply.question);
  showStatus(reply.status);
  if (view === "answers") {
    given = (await call("answers")).answers;
    showAnswers();
  }
}

for (const tab of document.querySelectorAll("[data-view]")) {
  tab.onclick = () => {
    view = tab.dataset.view;
    for (const other of document.querySelectorAll("[data-view]")) {
      $(other.dataset.view).hidden = other !== tab;
      other.ariaCurrent = other === tab ? "true" : null;
    }
    tab.blur();
    if (view === "answers") change(refresh);
  };
}

async function watch() {
  try {
    showStatus(await call("status"));
  } catch (error) {
    complain(error.message);
  }
  if (!isOver) setTimeout(watch, 700);
}

$("meaning").append(...options(setup.classes));
$("keyword").hidden = !setup.hasText;
$("search").oninput = showClasses;
$("filter").oninput = showAnswers;
$("phrase").oninput = $("meaning").onchange = () => preview().catch((error) => complain(error.message));
$("keyword").onsubmit = keep;
$("confirm").onclick = confirmTicked;
$("skip").onclick = () => answer("");
$("undo").onclick = () => { $("undo").blur(); undo(); };
$("finish").onclick = () => change(async () => showStatus(await call("finish", {})));
change(refresh).then(watch);
