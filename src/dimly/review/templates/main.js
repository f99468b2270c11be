// The views, and the start.
const LOADERS = { lookup: [showFound], sources: [showRules, showSuggestions], naming: [showClassSizes], team: [showTeam] };
const tabs = [...document.querySelectorAll("[data-view]")], load = () => Promise.all((LOADERS[view] ?? []).map((one) => one()));

async function refresh() {
  const reply = await call("next");
  showQuestion(reply.question);
  showStatus(reply.status);
  if (!isStale) await load();
}

function show(number) {
  const { dataset } = tabs[number];
  [view, sessionStorage[`view ${token}`]] = [dataset.view, number];
  for (const one of tabs) [$(one.dataset.view).hidden, one.ariaCurrent] = [one.dataset.view !== view, one === tabs[number] ? "page" : null];
  $(view).focus({ preventScroll: true });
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

tabs.forEach((one, number) => { one.onclick = () => { show(number); reporting(load)(); }; });
show(sessionStorage[`view ${token}`] ?? 0);
// A tab that is closed gives its row back. After a reload that message may still be on its way, so it is sent again.
addEventListener("pagehide", () => navigator.sendBeacon(address("leave"), JSON.stringify({ tab: (sessionStorage.left = tab) })));
async function start() {
  if (sessionStorage.left) await call("leave", { tab: sessionStorage.left });
  delete sessionStorage.left;
  await refresh();
}

// A refusal that made the page load again is still shown.
change(start).then(() => {
  if (sessionStorage.problem) complain(sessionStorage.problem);
  delete sessionStorage.problem;
  watch();
});
