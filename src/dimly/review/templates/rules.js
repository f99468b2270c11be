// The Rules and voters view: the active rules, and previewing, adding, editing and removing keywords.

// The keyword that the form is to replace, or null.
let edited = null;
const keyword = () => ({ label: $("meaning").value, rule: $("phrase").value.trim() });
const examples = (lines) => element("ul", {}, ...lines.map(([text, answer]) =>
  element("li", { className: "text" }, text, answer && element("b", {}, ` Checked as ${answer}.`))));

// Turn rules on or off, as one step that can be undone.
function switchRules(switches, message) {
  const body = { switches: switches.map((rule) => ({ ...rule, is_on: !rule.is_on })).reverse() };
  return sendChange("switch", { switches }, message, () => ({ path: "switch", body, message: "The rules are as they were." }));
}

// Return a rule's card, with its figures, examples and buttons.
function ruleCard({ label, rule, figures, examples: lines }) {
  const shownFigures = Object.entries(figures).filter(([name, value]) => value && !(label && name === "Says"));
  return element("div", { className: "card" },
    element("h3", {}, label ? `“${rule}” means ${label}` : rule),
    ...(shownFigures.length ? shownFigures.map(pair) : [note("Its figures will appear after the next refit.")]), examples(lines),
    label && setup.hasText ? button("Edit", () => loadKeyword(label, rule, { label, rule }), `Edit ${rule}`) : "", " ",
    button("Remove", () => switchRules([{ label, rule, is_on: false }], `Removed “${rule}”.`), `Remove ${rule}`));
}

const removedLine = ([label, rule]) => element("p", {}, label ? `“${rule}” means ${label} ` : `${rule} `,
  button("Restore", () => switchRules([{ label, rule, is_on: true }], `Restored “${rule}”.`), `Restore ${rule}`));

async function showRules() {
  const words = $("rule-words").value, reply = await callServer("rules", null, { words });
  if (words !== $("rule-words").value) return;
  redrawIfChanged("rules", reply, ({ rules, count, removed }) => [...rules.map(ruleCard),
    note(!count ? "No rules." : count > rules.length ? `The first ${rules.length} of ${count}. Search to find the others.` : ""),
    ...(removed.length ? [element("h2", {}, "Removed"), ...removed.map(removedLine)] : [])]);
}

async function showSuggestions() {
  redrawIfChanged("suggested", (await callServer("suggestions")).phrases, (phrases) => [
    phrases.length ? note("Your answers suggest these keywords. Their counts come from the same answers, so they are optimistic.") : "",
    ...phrases.map(([phrase, label, right, total]) => button(`${phrase}: ${label} (${right} of ${total})`, () => loadKeyword(label, phrase)))]);
}

// Show what the keyword in the form would cover, unless the form has changed while waiting.
async function preview() {
  const requested = keyword(), reply = requested.rule && await callServer("preview", requested);
  if (JSON.stringify(requested) !== JSON.stringify(keyword())) return;
  $("keep").disabled = !reply?.rows || reply.is_a_rule;
  if (!reply?.rows) return $("preview").replaceChildren(reply ? note("No text contains this phrase. Phrases match whole words.") : "");
  $("preview").replaceChildren(element("p", {}, reply.said), reply.is_a_rule ? note("It is already a rule for that class.") : "", examples(reply.examples));
}

// Put a keyword in the form and preview it. `replaced` is the existing keyword that it would replace.
function loadKeyword(label, phrase, replaced = null) {
  [$("meaning").value, $("phrase").value, edited] = [label, phrase, replaced];
  $("trying").textContent = edited ? `In place of “${edited.rule}”` : "Try a keyword";
  $("keep").textContent = edited ? "Replace" : "Keep";
  $("cancel").hidden = !edited;
  $("phrase").focus();
  $("phrase").oninput();
}

$("meaning").append(...options(setup.classes));
$("keyword").hidden = !setup.hasText;
$("phrase").oninput = $("meaning").onchange = showingErrors(preview);
$("rule-words").oninput = showingErrors(showRules);
$("cancel").onclick = () => loadKeyword($("meaning").value, "");
$("keyword").onsubmit = onSubmit(async () => {
  if ($("keep").disabled) return;
  const kept = keyword(), switches = [...(edited ? [{ ...edited, is_on: false }] : []), { ...kept, is_on: true }];
  if (await switchRules(switches, `Kept “${kept.rule}” for ${kept.label}.`)) loadKeyword(kept.label, "");
});
