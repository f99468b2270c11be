// The row that is asked, and the keys that answer it.
// With several labels a row, `setup.empty` is the answer for none, and keys tick labels until Enter saves them.
let ticked = new Set(), question = null, cursor = 0, lastPress = { key: "", time: 0 };
// Milliseconds within which a second press of a key is a bounce.
const BOUNCE = 100;

// A key always means one class, and a digit that is a class means itself.
// Where a class begins with a digit, that is typed like any name.
const keyOf = new Map(), numbered = setup.classes.filter((label) => /^\d/.test(label));
for (const label of numbered) if (label.length === 1 && numbered.filter((one) => one[0] === label).length === 1) keyOf.set(label, label);
if (setup.other && !numbered.some((label) => label[0] === "0")) keyOf.set(setup.other, "0");
if (!numbered.length) {
  setup.classes.filter((label) => label !== setup.other).slice(0, 9).forEach((label, i) => keyOf.set(label, String(i + 1)));
}

function showQuestion(next) {
  question = next;
  $("search").value = "";
  cursor = 0;
  ticked = new Set(setup.empty ? (question?.suggestion ?? "").split("|").filter((label) => label && label !== setup.empty) : []);
  $("confirm").hidden = !(question && setup.empty);
  $("controls").hidden = $("skip").hidden = !question;
  $("none").hidden = !(question && offersNone);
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

const plain = (text) => text.normalize("NFKD").toLowerCase().replace(/[\s\p{P}\p{M}]/gu, "");

function matching() {
  const typed = $("search").value.trim(), wanted = plain(typed);
  const rank = (label) => (label === typed ? 0 : plain(label) === wanted ? 1 : plain(label).startsWith(wanted) ? 2 : 3);
  const found = setup.classes.filter((label) => typed.split(/[\s\p{P}]+/u).every((word) => plain(label).includes(plain(word))));
  // Among many classes, the suggestion comes first.
  const first = (label) => setup.classes.length > 9 && label === question?.suggestion;
  return typed ? found.sort((a, b) => rank(a) - rank(b)) : [...found.filter(first), ...found.filter((label) => !first(label))];
}

const proposed = () => ($("search").value.trim() ? matching()[cursor] : !setup.empty && question?.suggestion);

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
  const isSearching = Boolean($("search").value), offer = proposed(), found = matching().slice(0, MOST_LINES);
  const button = (label) => element("button",
    { className: label === offer || ticked.has(label) ? "chosen" : "", onclick: once(() => choose(label)) },
    ...(keyOf.has(label) && !isSearching ? [element("kbd", {}, keyOf.get(label))] : []),
    ...(label === offer ? [element("kbd", {}, "Enter")] : []), (ticked.has(label) ? "✓ " : "") + label);
  $("classes").replaceChildren(...(found.length ? found.map(button) : [note("No class matches. Escape clears the search.")]));
  if (isSearching) $("classes").querySelector(".chosen")?.scrollIntoView({ block: "nearest" });
}

// The first "none of these" makes the class for it.
const offersNone = setup.canChange && !setup.other && !numbered.some((label) => label[0] === "0");
const answerNone = () => answer("none", () => changeClasses({}, "There is no class for other rows any more."));

function answer(label, prepare) {
  if (!question) return;
  const asked = question;
  change(async () => {
    await prepare?.();
    const reply = await call("answer", { row: asked.row, answer: label, random: asked.random });
    const body = { row: asked.row, answer: null, before: label };
    remember({ path: "answer", body, asked, said: `Took back the answer for row ${asked.id}.` });
    $("saved").textContent = label ? `Saved: row ${asked.id} is ${label}.` : `Skipped row ${asked.id}.`;
    document.activeElement.blur();
    showQuestion(reply.question);
    showStatus(reply.status);
  });
}

function isBounce({ key, timeStamp }) {
  const last = lastPress;
  lastPress = { key, time: timeStamp, row: question?.row };
  return key === last.key && timeStamp - last.time < BOUNCE && last.row !== question?.row;
}

function search(at) {
  cursor = Math.max(Math.min(at, matching().length - 1, MOST_LINES - 1), 0);
  showClasses();
}

// No letter is a shortcut, so that a class's name can simply be typed.
document.addEventListener("keydown", (event) => {
  const { key, target } = event, isTyping = target === $("search"), isInField = target.tagName === "INPUT";
  if (isOver || event.altKey) return;
  if (event.ctrlKey || event.metaKey) {
    if (key.toLowerCase() !== "z" || event.shiftKey || event.repeat || (isInField && target.value)) return;
    undo();
  } else if (view !== "rows" || (target.tagName === "BUTTON" && ["Enter", " "].includes(key))) return;
  else if (isTyping && ["ArrowDown", "ArrowUp"].includes(key)) search(cursor + (key === "ArrowDown" ? 1 : -1));
  else if (key === "Escape") { $("search").value = ""; $("search").blur(); search(0); }
  else if ((isTyping && key !== "Enter") || event.repeat) return;
  else if (isBounce(event)) event.stopPropagation();
  else if (key === "Enter") proposed() ? choose(proposed()) : setup.empty && !isTyping && confirmTicked();
  else if (key === " ") answer("");
  else if (key === "0" && offersNone) answerNone();
  else if (key === "/") $("search").focus();
  else {
    const label = setup.classes.find((one) => keyOf.get(one) === key);
    if (!label) return key.length === 1 && $("search").focus();
    choose(label);
  }
  event.preventDefault();
});

$("search").oninput = () => search(0);
$("confirm").onclick = once(confirmTicked);
$("none").onclick = once(answerNone);
$("skip").onclick = once(() => answer(""));
