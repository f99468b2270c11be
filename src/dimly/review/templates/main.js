// Switching between views, polling the status, and starting the page.

// The functions that load each view's data.
const LOADERS = { lookup: [showFound], sources: [showRules, showSuggestions], naming: [showClassSizes], team: [showTeam] };
const tabs = [...document.querySelectorAll("[data-view]")], loadView = () => Promise.all((LOADERS[view] ?? []).map((loader) => loader()));

// Fetch and show the next question, the status and the current view's data.
async function refresh() {
  const reply = await callServer("next");
  showQuestion(reply.question);
  showStatus(reply.status);
  if (!isStale) await loadView();
}

// Switch to the view with this index, and remember it for a reload.
function showView(number) {
  const { dataset } = tabs[number];
  [view, sessionStorage[`view ${token}`]] = [dataset.view, number];
  for (const viewButton of tabs) [$(viewButton.dataset.view).hidden, viewButton.ariaCurrent] = [viewButton.dataset.view !== view, viewButton === tabs[number] ? "page" : null];
  $(view).focus({ preventScroll: true });
}

// Poll the server's status until the review has finished.
async function pollStatus() {
  try {
    const status = await callServer("status");
    if ($("problem").textContent === SERVER_STOPPED) showError("");
    showStatus(status);
  } catch (error) {
    showError(error.message);
  }
  if (!isFinished) setTimeout(pollStatus, 700);
}

tabs.forEach((viewButton, number) => { viewButton.onclick = () => { showView(number); showingErrors(loadView)(); }; });
showView(sessionStorage[`view ${token}`] ?? 0);
// A tab that is closed releases its row. After a reload that request may still be on its way, so `start` repeats it.
addEventListener("pagehide", () => navigator.sendBeacon(urlFor("leave"), JSON.stringify({ tab: (sessionStorage.left = tab) })));
async function start() {
  if (sessionStorage.left) await callServer("leave", { tab: sessionStorage.left });
  delete sessionStorage.left;
  await refresh();
}

// Start the page, and show any error that caused it to reload.
runChange(start).then(() => {
  if (sessionStorage.problem) showError(sessionStorage.problem);
  delete sessionStorage.problem;
  pollStatus();
});
