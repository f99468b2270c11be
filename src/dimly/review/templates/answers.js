// The answers so far, to correct or remove.
let given = [];

function correct({ row, id, answer: before, random }, label) {
  change(async () => {
    await call("answer", { row, answer: label, before });
    remember({ path: "answer", body: { row, answer: before, before: label, random }, said: `Row ${id} has its earlier answer again.` });
    $("saved").textContent = label === null ? `Removed the answer for row ${id}.` : `Saved: row ${id} is ${label || "skipped"}.`;
    await refresh();
  });
}

// Arrow keys pass through a list's other choices, so a choice counts only once it is saved.
function answerLine(one) {
  const save = element("button", { className: "primary", hidden: true }, "Save");
  const properties = { ariaLabel: `Answer for row ${one.id}`, oninput: () => { save.hidden = choice.value === one.answer; } };
  const choice = setup.empty ? element("input", properties) : element("select", properties, ...options([...setup.classes, ""]));
  choice.value = one.answer;
  const remove = element("button", { type: "button", onclick: once(() => correct(one, null)) }, "Remove");
  const pictures = setup.images.map((column) => element("img", { src: address("image/" + one.row, { column }), alt: column, loading: "lazy" }));
  return element("form", { className: "card", onsubmit: (event) => { event.preventDefault(); correct(one, choice.value); } },
    element("p", { className: "tag" }, `Row ${one.id} · ${one.random ? "drawn" : "picked"}`),
    ...pictures, element("p", { className: "text" }, one.text), choice, " ", save, " ", remove);
}

function showAnswers() {
  const wanted = $("filter").value.toLowerCase();
  const found = given.filter((one) => [one.id, one.text, one.answer].join(" ").toLowerCase().includes(wanted));
  $("given").replaceChildren(...(found.length ? found.slice(0, MOST_LINES).map(answerLine) : [note("No answers.")]),
    found.length > MOST_LINES ? note(`The newest ${MOST_LINES} of ${found.length}. Search to find the others.`) : "");
}

$("filter").oninput = showAnswers;
