// The Rows view: the row to answer, and the classes to choose from.
// In a multi-label job, `setup.empty` is the answer for no label, and keys tick labels until Enter saves them.
let ticked = new Set(), question = null, cursor = 0;

// Each class's shortcut key. If any class begins with a digit, the classes are not numbered: a one-digit class has
// that digit as its key, unless another class begins with it too, and the others are typed by name.
const keyOf = new Map(), numbered = setup.classes.filter((label) => /^\d/.test(label));
for (const label of numbered) if (label.length === 1 && numbered.filter((other) => other[0] === label).length === 1) keyOf.set(label, label);
if (setup.other && !numbered.some((label) => label[0] === "0")) keyOf.set(setup.other, "0");
if (!numbered.length) {
  setup.classes.filter((label) => label !== setup.other).slice(0, 9).forEach((label, i) => keyOf.set(label, String(i + 1)));
}

// What the page says of each kind of question that comes without a suggestion.
const QUESTION_KINDS = {
  drawn: { why: "drawn at random", note: "This row measures accuracy, so the votes and the suggestion are hidden." },
  second: { why: "a second opinion", note: "Another reviewer has answered this row. Their answer is hidden, to measure how often you agree." },
};

// Show a question, or that none is left if it is null.
function showQuestion(next) {
  question = next;
  $("search").value = "";
  cursor = 0;
  ticked = new Set(setup.empty ? (question?.suggestion ?? "").split("|").filter((label) => label && label !== setup.empty) : []);
  $("confirm").hidden = !(question && setup.empty);
  $("controls").hidden = $("skip").hidden = !question;
  $("none").hidden = !(question && offersNone);
  $("about").textContent = !question ? "Done" : `Row ${question.id} · ${QUESTION_KINDS[question.kind]?.why ?? (question.why || "picked")}`;
  $("fields").replaceChildren(...(question ? question.fields.map(field) : ["Every row has an answer. Press Finish to refit."]).filter(Boolean));
  $("hints").replaceChildren(...(!question ? [] : question.said?.map(pair) ?? [note(QUESTION_KINDS[question.kind].note)]));
  showClasses();
}

// Return the element for one of the row's cells: an image, a text, or a name and value.
function field({ name, value, kind }) {
  if (kind === "image") return picture(question.row, name, value || name);
  return value && (kind === "text" ? element("p", { className: "text", title: name }, value) : pair([name, value]));
}

// Remove case, accents, spaces and punctuation, for matching class names.
const normalise = (text) => text.normalize("NFKD").toLowerCase().replace(/[\s\p{P}\p{M}]/gu, "");

// Return the classes that match the search box, the best match first.
function matchingClasses() {
  const typed = $("search").value.trim(), wanted = normalise(typed);
  const rank = (label) => (label === typed ? 0 : normalise(label) === wanted ? 1 : normalise(label).startsWith(wanted) ? 2 : 3);
  const matches = setup.classes.filter((label) => typed.split(/[\s\p{P}]+/u).every((word) => normalise(label).includes(normalise(word))));
  // Among many classes, the suggestion comes first.
  const isFirst = (label) => setup.classes.length > 9 && label === question?.suggestion;
  return typed ? matches.sort((a, b) => rank(a) - rank(b)) : [...matches.filter(isFirst), ...matches.filter((label) => !isFirst(label))];
}

// Return the class that Enter would choose: the highlighted match, or else the suggestion.
const proposedClass = () => ($("search").value.trim() ? matchingClasses()[cursor] : !setup.empty && question?.suggestion);

const confirmTicked = () => answer([...ticked].join("|") || setup.empty);

// Answer with a class or, in a multi-label job, tick or untick it.
function choose(label) {
  if (!setup.empty) return answer(label);
  if (label === setup.empty) ticked.clear();
  else if (!ticked.delete(label)) ticked.add(label);
  $("search").value = "";
  $("rows").focus();
  showClasses();
}

function showClasses() {
  const isSearching = Boolean($("search").value), offer = proposedClass(), matches = matchingClasses().slice(0, MAX_ITEMS);
  const choice = (label) => element("button",
    { className: label === offer || ticked.has(label) ? "chosen" : "", ariaPressed: setup.empty ? ticked.has(label) : null, onclick: onSingleClick(() => choose(label)) },
    ...(keyOf.has(label) && !isSearching ? [element("kbd", {}, keyOf.get(label))] : []),
    ...(label === offer ? [element("kbd", {}, "Enter")] : []), (ticked.has(label) ? "✓ " : "") + label);
  $("classes").replaceChildren(...(matches.length ? matches.map(choice) : [note("No class matches. Escape clears the search.")]));
  if (isSearching) $("classes").querySelector(".chosen")?.scrollIntoView({ block: "nearest" });
}

// The first "none of these" answer creates the class for it.
const offersNone = setup.canChange && !setup.other && !numbered.some((label) => label[0] === "0");
const answerNone = () => confirmNewClass() && answer("none", async () => ({ path: "keys", body: await callServer("classes", {}) }));

// Save an answer for the current row, and show the next row.
// The optional `prepare` makes a change that the answer needs, and returns the request that undoes that change.
function answer(label, prepare) {
  if (!question) return;
  const asked = question;
  runChange(async () => {
    const then = await prepare?.();
    const reply = await callServer("answer", { row: asked.row, answer: label, kind: asked.kind });
    const body = { row: asked.row, answer: null, before: label, kind: asked.kind };
    updateUndoSteps({ path: "answer", body, asked, then, message: `Took back the answer for row ${asked.id}.` });
    $("saved").textContent = label ? `Saved: row ${asked.id} is ${label}.` : `Skipped row ${asked.id}.`;
    $("rows").focus({ preventScroll: true });
    showQuestion(reply.question);
    showStatus(reply.status);
  });
}

// Highlight the matching class at the index `at`.
function highlightMatch(at) {
  cursor = Math.max(Math.min(at, matchingClasses().length - 1, MAX_ITEMS - 1), 0);
  showClasses();
}

$("search").oninput = () => highlightMatch(0);
$("confirm").onclick = onSingleClick(confirmTicked);
$("none").onclick = onSingleClick(answerNone);
$("skip").onclick = onSingleClick(() => answer(""));
