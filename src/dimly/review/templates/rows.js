// The row that is asked, and its classes.
// With several labels a row, `setup.empty` is the answer for none, and keys tick labels until Enter saves them.
let ticked = new Set(), question = null, cursor = 0;

// A key always means one class, and a digit that is a class means itself.
// Where a class begins with a digit, that is typed like any name.
const keyOf = new Map(), numbered = setup.classes.filter((label) => /^\d/.test(label));
for (const label of numbered) if (label.length === 1 && numbered.filter((one) => one[0] === label).length === 1) keyOf.set(label, label);
if (setup.other && !numbered.some((label) => label[0] === "0")) keyOf.set(setup.other, "0");
if (!numbered.length) {
  setup.classes.filter((label) => label !== setup.other).slice(0, 9).forEach((label, i) => keyOf.set(label, String(i + 1)));
}

const ASKED = {
  drawn: { why: "drawn at random", note: "This row measures accuracy, so the votes and the suggestion are hidden." },
  second: { why: "a second opinion", note: "Another reviewer has answered this row. Their answer is hidden, to measure how often you agree." },
};

function showQuestion(next) {
  question = next;
  $("search").value = "";
  cursor = 0;
  ticked = new Set(setup.empty ? (question?.suggestion ?? "").split("|").filter((label) => label && label !== setup.empty) : []);
  $("confirm").hidden = !(question && setup.empty);
  $("controls").hidden = $("skip").hidden = !question;
  $("none").hidden = !(question && offersNone);
  $("about").textContent = !question ? "Done" : `Row ${question.id} · ${ASKED[question.kind]?.why ?? (question.why || "picked")}`;
  $("fields").replaceChildren(...(question ? question.fields.map(field) : ["Every row has an answer. Finish, to refit."]).filter(Boolean));
  $("hints").replaceChildren(...(!question ? [] : question.said?.map(pair) ?? [note(ASKED[question.kind].note)]));
  showClasses();
}

function field({ name, value, kind }) {
  if (kind === "image") return picture(question.row, name, value || name);
  return value && (kind === "text" ? element("p", { className: "text", title: name }, value) : pair([name, value]));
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
  $("rows").focus();
  showClasses();
}

function showClasses() {
  const isSearching = Boolean($("search").value), offer = proposed(), found = matching().slice(0, MOST_LINES);
  const choice = (label) => element("button",
    { className: label === offer || ticked.has(label) ? "chosen" : "", ariaPressed: setup.empty ? ticked.has(label) : null, onclick: once(() => choose(label)) },
    ...(keyOf.has(label) && !isSearching ? [element("kbd", {}, keyOf.get(label))] : []),
    ...(label === offer ? [element("kbd", {}, "Enter")] : []), (ticked.has(label) ? "✓ " : "") + label);
  $("classes").replaceChildren(...(found.length ? found.map(choice) : [note("No class matches. Escape clears the search.")]));
  if (isSearching) $("classes").querySelector(".chosen")?.scrollIntoView({ block: "nearest" });
}

// The first "none of these" makes the class for it.
const offersNone = setup.canChange && !setup.other && !numbered.some((label) => label[0] === "0");
const answerNone = () => mayChangeClasses() && answer("none", async () => ({ path: "keys", body: await call("classes", {}) }));

// `prepare` returns the request that takes it back.
function answer(label, prepare) {
  if (!question) return;
  const asked = question;
  change(async () => {
    const then = await prepare?.();
    const reply = await call("answer", { row: asked.row, answer: label, kind: asked.kind });
    const body = { row: asked.row, answer: null, before: label, kind: asked.kind };
    remember({ path: "answer", body, asked, then, said: `Took back the answer for row ${asked.id}.` });
    $("saved").textContent = label ? `Saved: row ${asked.id} is ${label}.` : `Skipped row ${asked.id}.`;
    $("rows").focus({ preventScroll: true });
    showQuestion(reply.question);
    showStatus(reply.status);
  });
}

function search(at) {
  cursor = Math.max(Math.min(at, matching().length - 1, MOST_LINES - 1), 0);
  showClasses();
}

$("search").oninput = () => search(0);
$("confirm").onclick = once(confirmTicked);
$("none").onclick = once(answerNone);
$("skip").onclick = once(() => answer(""));
