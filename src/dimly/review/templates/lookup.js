// The Find rows view: searching by words, state, class, reviewer or source, and answering or correcting a row.

// Save a listed row's answer, or remove it if `label` is null. `settles` also settles a disagreement on the row.
function setAnswer({ row, id, answer: before, kind, seen }, label, settles = null) {
  const message = label === null ? `Removed the answer for row ${id}.` : `Saved: row ${id} is ${label || "skipped"}.`;
  const body = { row, answer: before, before: label, kind, settles: settles && false };
  return sendChange("answer", { row, answer: label, before, settles, seen }, message, () => ({ path: "answer", body, message: `Row ${id} is as it was.` }));
}

// Return the form for a row's answer. It needs a Save button, since arrow keys pass through a list's other choices.
// With `isOffered`, the button shows before the value has changed.
function answerForm(card, value, work, isOffered) {
  const save = element("button", { className: "primary", ariaLabel: `Save row ${card.id}`, hidden: !isOffered }, "Save");
  const properties = { ariaLabel: `Answer for row ${card.id}`, oninput: () => { save.hidden = !isOffered && choice.value === value; } };
  const choice = setup.empty ? element("input", { ...properties, placeholder: `a|b, or ${setup.empty}`, required: true }) : element("select", properties, ...options([...setup.classes, ""]));
  choice.value = value;
  return element("form", { onsubmit: onSubmit(() => save.hidden || work(choice.value)) }, choice, " ", save, " ");
}

// Return a row's card: its id and the tags in `about`, its images and text, what was said of it, and the controls.
const rowCard = (card, about, ...controls) => element("div", { className: "card" }, tag([`Row ${card.id}`, ...about].filter(Boolean).join(" · ")),
  ...setup.images.map((column) => Object.assign(picture(card.row, column, column), { loading: "lazy" })),
  element("p", { className: "text" }, card.text), element("div", {}, ...card.said.map(pair)), ...controls);

// Return the card of a search result, with the controls to answer it or remove its answer.
function foundCard(card) {
  const isOpen = card.answer === null, value = card.answer ?? card.label;
  const form = answerForm(card, value, (label) => setAnswer(card, label, isDisputed() ? true : null), Boolean(value) && (isOpen || isDisputed()));
  if (!isOpen) form.append(button("Remove", () => setAnswer(card, null), `Remove row ${card.id}'s answer`));
  return rowCard(card, isOpen ? ["not answered here"] : [card.answer ? "" : "skipped", card.kind, card.reviewer], form);
}

const isDisputed = () => $("among").value === "disputed";
let firstFound = 0;
const currentSearch = () => ({ words: $("words").value, label: $("of-class").value, source: $("of-source").value,
  reviewer: $("of-reviewer").value, among: $("among").value, start: firstFound });

// Set a filter's options, keeping its choice if that still exists. A filter without options is hidden.
function fillFilter(id, any, names) {
  const chosen = $(id).value;
  redrawIfChanged(id, names, () => [element("option", { value: "" }, any), ...options(names)]);
  [$(id).value, $(id).hidden] = [names.includes(chosen) ? chosen : "", !names.length];
}

// Run the search and show one page of results, unless the search has changed while waiting.
async function showFound() {
  const query = currentSearch(), { rows, count, start, size, sources, reviewers } = await callServer("find", query);
  if (JSON.stringify(query) !== JSON.stringify(currentSearch())) return;
  fillFilter("of-source", "Any source", sources);
  fillFilter("of-reviewer", "Any reviewer", reviewers);
  $("count").textContent = (count > rows.length ? `${start + 1} to ${start + rows.length} of ` : "") + `${counted(count, "row")}.` +
    (rows.some((card) => card.answer === null) ? " Answers to rows that you look up train the model, but do not measure its accuracy." : "");
  redrawIfChanged("found", [rows, query.among], () => rows.map(foundCard));
  for (const [id, first] of [["earlier", start - size], ["later", start + size]]) {
    $(id).hidden = first < 0 || first >= count;
    $(id).onclick = () => { showResultsFrom(first); $("lookup").scrollIntoView(); };
  }
}

// Show the page of results that starts at the index `first`.
function showResultsFrom(first) {
  firstFound = first;
  showingErrors(showFound)();
}

$("of-class").append(...options(setup.classes));
$("finding").oninput = () => showResultsFrom(0);
$("finding").onsubmit = onSubmit(() => showResultsFrom(0));
