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

function show(wanted) {
  view = sessionStorage[`view ${token}`] = wanted;
  for (const button of document.querySelectorAll("[data-view]")) {
    $(button.dataset.view).hidden = button.dataset.view !== view;
    button.ariaCurrent = button.dataset.view === view ? "true" : null;
  }
  document.activeElement.blur();
  if (view === "sources" && setup.hasText) showSuggestions().catch((error) => complain(error.message));
}

for (const button of document.querySelectorAll("[data-view]")) {
  button.onclick = () => {
    show(button.dataset.view);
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
show(sessionStorage[`view ${token}`] ?? view);
change(refresh).then(watch);
