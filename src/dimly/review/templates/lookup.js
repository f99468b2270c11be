// Any row, found by its words, class or source, to answer or correct.
function setAnswer({ row, id, answer: before, kind }, label, settles = null) {
  const said = label === null ? `Removed the answer for row ${id}.` : `Saved: row ${id} is ${label || "skipped"}.`;
  const body = { row, answer: before, before: label, kind, settles: settles && false };
  return act("answer", { row, answer: label, before, settles }, said, () => ({ path: "answer", body, said: `Row ${id} is as it was.` }));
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
  const isOpen = one.answer === null, form = answerForm(one, one.answer ?? one.label, (label) => setAnswer(one, label), isOpen);
  if (!isOpen) form.append(button("Remove", () => setAnswer(one, null), `Remove row ${one.id}'s answer`));
  return rowCard(one, isOpen ? ["not answered here"] : [one.kind, one.reviewer], form);
}

const sought = () => ({ words: $("words").value, label: $("of-class").value, source: $("of-source").value, among: $("among").value });

async function showFound() {
  const asked = sought(), { rows, count, sources } = await call("find", asked);
  if (JSON.stringify(asked) !== JSON.stringify(sought())) return;
  fill("of-source", sources, () => [element("option", { value: "" }, "Any source"), ...options(sources)]);
  $("count").textContent = (count > rows.length ? `The first ${rows.length} of ${counted(count, "row")}.` : `${counted(count, "row")}.`) +
    (asked.among === "answered" ? "" : " An answer to a row that you look up teaches, and does not measure.");
  fill("found", rows, () => rows.map(foundCard));
}

$("of-class").append(...options(setup.classes));
$("finding").oninput = reporting(showFound);
$("finding").onsubmit = submitted(reporting(showFound));
