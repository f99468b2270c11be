// The classes: to add, rename and merge, and the themes among the rows that fit none.
// The next status shows that the classes have changed, and every tab then loads the page again.
const changeClasses = (body, said) => (body.old || mayChangeClasses()) && act("classes", body, "The classes are changed.", (undoing) => ({ path: "keys", body: undoing, said }));

function classLine(old) {
  const name = element("input", { value: old, ariaLabel: `Name of ${old}`, oninput: () => {
    save.hidden = name.value.trim() === old;
    save.textContent = setup.classes.includes(name.value.trim()) ? "Merge" : "Rename";
  } });
  const save = element("button", { className: "primary", hidden: true });
  const rename = () => save.hidden || changeClasses({ old, new: name.value.trim() }, `${old} is a class again.`);
  return element("form", { onsubmit: submitted(rename) }, name, " ", save, old === setup.other ? " none of the others" : "");
}

function themeCard({ rows, words, texts }) {
  const phrases = [...words.matchAll(/“(.+?)”/g)].slice(0, 3).map((found) => found[1]);
  const name = element("input", { ariaLabel: `Class for ${words}`, placeholder: "Its name", required: true });
  const add = () => changeClasses({ new: name.value, phrases }, "The class is taken back.");
  return element("form", { className: "card", onsubmit: submitted(add) },
    tag(`${counted(rows, "row")} · ${words}`), ...texts.filter(Boolean).map(note),
    name, " ", element("button", {}, "Make it a class"), phrases.length ? note(`Its keywords will be: ${phrases.join(", ")}.`) : "");
}

function showThemes(themes) {
  // A name that is being typed must not vanish under a refit.
  if ($("themes").contains(document.activeElement)) return;
  fill("themes", themes, () => (themes.length ? [element("h2", {}, "Themes among the rows that fit no class"), ...themes.map(themeCard)] : []));
}

$("names").append(...setup.classes.map(classLine));
$("adding").onsubmit = submitted(() => changeClasses({ new: $("added").value }, "The class is taken back."));
document.querySelector("[data-view=naming]").hidden = !setup.canChange;
