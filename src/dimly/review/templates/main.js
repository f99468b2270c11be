// The views, and the start.
const LOADERS = { lookup: [showFound], sources: [showRules, showSuggestions], team: [showTeam] };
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
  if (dataset.among) {
    $("finding").reset();
    $("among").value = dataset.among;
  }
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
// A refusal that made the page load again is still shown.
change(refresh).then(() => {
  if (sessionStorage.problem) complain(sessionStorage.problem);
  delete sessionStorage.problem;
  watch();
});
