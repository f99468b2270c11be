// Any row, found by its words, state, class, reviewer or source, to answer or correct.
function setAnswer({ row, id, answer: before, kind, seen }, label, settles = null) {
  const said = label === null ? `Removed the answer for row ${id}.` : `Saved: row ${id} is ${label || "skipped"}.`;
  const body = { row, answer: before, before: label, kind, settles: settles && false };
  return act("answer", { row, answer: label, before, settles, seen }, said, () => ({ path: "answer", body, said: `Row ${id} is as it was.` }));
}

// Arrow keys pass through a list's other choices, so a choice counts only once it is saved.
function answerForm(one, value, work, isOffered) {
  const save = element("button", { className: "primary", ariaLabel: `Save row ${one.id}`, hidden: !isOffered }, "Save");
  const properties = { ariaLabel: `Answer for row ${one.id}`, oninput: () => { save.hidden = !isOffered && choice.value === value; } };
  const choice = setup.empty ? element("input", { ...properties, placeholder: `a|b, or ${setup.empty}`, required: true }) : element("select", properties, ...options([...setup.classes, ""]));
  choice.value = value;
  return element("form", { onsubmit: submitted(() => save.hidden || work(choice.value)) }, choice, " ", save, " ");
}

const rowCard = (one, about, ...controls) => element("div", { className: "card" }, tag([`Row ${one.id}`, ...about].filter(Boolean).join(" · ")),
  ...setup.images.map((column) => Object.assign(picture(one.row, column, column), { loading: "lazy" })),
  element("p", { className: "text" }, one.text), element("div", {}, ...one.said.map(pair)), ...controls);

function foundCard(one) {
  const isOpen = one.answer === null, value = one.answer ?? one.label;
  const form = answerForm(one, value, (label) => setAnswer(one, label, isDisputed() ? true : null), Boolean(value) && (isOpen || isDisputed()));
  if (!isOpen) form.append(button("Remove", () => setAnswer(one, null), `Remove row ${one.id}'s answer`));
  return rowCard(one, isOpen ? ["not answered here"] : [one.answer ? "" : "skipped", one.kind, one.reviewer], form);
}

const isDisputed = () => $("among").value === "disputed";
let firstFound = 0;
const sought = () => ({ words: $("words").value, label: $("of-class").value, source: $("of-source").value,
  reviewer: $("of-reviewer").value, among: $("among").value, start: firstFound });

function fillFilter(id, any, names) {
  const chosen = $(id).value;
  fill(id, names, () => [element("option", { value: "" }, any), ...options(names)]);
  [$(id).value, $(id).hidden] = [names.includes(chosen) ? chosen : "", !names.length];
}

async function showFound() {
  const asked = sought(), { rows, count, start, size, sources, reviewers } = await call("find", asked);
  if (JSON.stringify(asked) !== JSON.stringify(sought())) return;
  fillFilter("of-source", "Any source", sources);
  fillFilter("of-reviewer", "Any reviewer", reviewers);
  $("count").textContent = (count > rows.length ? `${start + 1} to ${start + rows.length} of ` : "") + `${counted(count, "row")}.` +
    (rows.some((one) => one.answer === null) ? " An answer to a row that you look up teaches, and does not measure." : "");
  fill("found", [rows, asked.among], () => rows.map(foundCard));
  for (const [id, first] of [["earlier", start - size], ["later", start + size]]) {
    $(id).hidden = first < 0 || first >= count;
    $(id).onclick = () => { turnTo(first); $("lookup").scrollIntoView(); };
  }
}

function turnTo(first) {
  firstFound = first;
  reporting(showFound)();
}

$("of-class").append(...options(setup.classes));
$("finding").oninput = () => turnTo(0);
$("finding").onsubmit = submitted(() => turnTo(0));
