// The rules in use, and keywords to try, keep, edit and remove.
let edited = null;
const keyword = () => ({ label: $("meaning").value, rule: $("phrase").value.trim() });
const examples = (lines) => element("ul", {}, ...lines.map(([text, answer]) =>
  element("li", { className: "text" }, text, answer && element("b", {}, ` Checked as ${answer}.`))));

function switchRules(switches, said) {
  const body = { switches: switches.map((one) => ({ ...one, is_on: !one.is_on })).reverse() };
  return act("switch", { switches }, said, () => ({ path: "switch", body, said: "The rules are as they were." }));
}

function ruleCard({ label, rule, figures, examples: lines }) {
  const known = Object.entries(figures).filter(([name, value]) => value && !(label && name === "Says"));
  return element("div", { className: "card" },
    element("h3", {}, label ? `“${rule}” means ${label}` : rule),
    ...(known.length ? known.map(pair) : [note("Its figures follow the next refit.")]), examples(lines),
    label && setup.hasText ? button("Edit", () => tryOut(label, rule, { label, rule }), `Edit ${rule}`) : "", " ",
    button("Remove", () => switchRules([{ label, rule, is_on: false }], `Removed “${rule}”.`), `Remove ${rule}`));
}

const removedLine = ([label, rule]) => element("p", {}, label ? `“${rule}” means ${label} ` : `${rule} `,
  button("Restore", () => switchRules([{ label, rule, is_on: true }], `Restored “${rule}”.`), `Restore ${rule}`));

async function showRules() {
  const words = $("rule-words").value, found = await call("rules", null, { words });
  if (words !== $("rule-words").value) return;
  fill("rules", found, ({ rules, count, removed }) => [...rules.map(ruleCard),
    note(!count ? "No rules." : count > rules.length ? `The first ${rules.length} of ${count}. Search to find the others.` : ""),
    ...(removed.length ? [element("h2", {}, "Removed"), ...removed.map(removedLine)] : [])]);
}

async function showSuggestions() {
  fill("suggested", (await call("suggestions")).phrases, (phrases) => [
    phrases.length ? note("Your answers suggest these. They were chosen on those answers, which flatter them.") : "",
    ...phrases.map(([phrase, label, right, total]) => button(`${phrase}: ${label} (${right} of ${total})`, () => tryOut(label, phrase)))]);
}

async function preview() {
  const asked = keyword(), found = asked.rule && await call("preview", asked);
  if (JSON.stringify(asked) !== JSON.stringify(keyword())) return;
  $("keep").disabled = !found?.rows || found.is_a_rule;
  if (!found?.rows) return $("preview").replaceChildren(found ? note("No text holds it. Phrases match whole words.") : "");
  $("preview").replaceChildren(element("p", {}, found.said), found.is_a_rule ? note("It is already a rule for that class.") : "", examples(found.examples));
}

function tryOut(label, phrase, replaced = null) {
  [$("meaning").value, $("phrase").value, edited] = [label, phrase, replaced];
  $("trying").textContent = edited ? `In place of “${edited.rule}”` : "Try a keyword";
  $("keep").textContent = edited ? "Replace" : "Keep";
  $("cancel").hidden = !edited;
  $("phrase").focus();
  $("phrase").oninput();
}

$("meaning").append(...options(setup.classes));
$("keyword").hidden = !setup.hasText;
$("phrase").oninput = $("meaning").onchange = reporting(preview);
$("rule-words").oninput = reporting(showRules);
$("cancel").onclick = () => tryOut($("meaning").value, "");
$("keyword").onsubmit = submitted(async () => {
  if ($("keep").disabled) return;
  const kept = keyword(), switches = [...(edited ? [{ ...edited, is_on: false }] : []), { ...kept, is_on: true }];
  if (await switchRules(switches, `Kept “${kept.rule}” for ${kept.label}.`)) tryOut(kept.label, "");
});
