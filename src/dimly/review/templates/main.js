// The views, and the start.
async function refresh() {
  const reply = await call("next");
  showQuestion(reply.question);
  showStatus(reply.status);
  if (view === "answers") {
    given = (await call("answers")).answers;
    showAnswers();
  }
}

for (const button of document.querySelectorAll("[data-view]")) {
  button.onclick = () => {
    view = button.dataset.view;
    for (const other of document.querySelectorAll("[data-view]")) {
      $(other.dataset.view).hidden = other !== button;
      other.ariaCurrent = other === button ? "true" : null;
    }
    button.blur();
    if (view === "answers") change(refresh);
  };
}

async function watch() {
  try {
    const status = await call("status");
    if ($("problem").textContent === LOST) complain("");
    showStatus(status);
  } catch (error) {
    complain(error.message);
  }
  if (!isOver) setTimeout(watch, 700);
}

$("undo").onclick = once(() => { $("undo").blur(); undo(); });
$("finish").onclick = () => change(async () => showStatus(await call("finish", {})));
change(refresh).then(watch);
