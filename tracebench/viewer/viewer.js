// Progressive enhancement: live updates, the asynchronous comparison, the run selection and keyboard navigation.
const IDLE_POLL_INTERVAL_MS = 1500;
// The path has the viewer's token, so another viewer on the same port starts with no selection.
const SELECTION_KEY = new URL(".", location).pathname;

const selectAll = (selector, root = document) => [...root.querySelectorAll(selector)];
const fetchText = async (url) => (await fetch(url)).text();
const fetchMain = async (url) => new DOMParser().parseFromString(await fetchText(url), "text/html").querySelector("main");

async function loadDeferredContent(root) {
  const placeholder = root.querySelector("[data-load]");
  if (placeholder) placeholder.replaceWith(...selectAll(".card", await fetchMain(placeholder.dataset.load)));
}

// Gives `kept` the surroundings of `counterpart`, up to <main>. Detaching `kept` would close its open menu.
function replaceSurroundings(kept, counterpart) {
  if (kept.matches("main")) return;
  const siblings = [...counterpart.parentElement.childNodes];
  const index = siblings.indexOf(counterpart);
  [...kept.parentElement.childNodes].filter((node) => node !== kept).forEach((node) => node.remove());
  kept.before(...siblings.slice(0, index));
  kept.after(...siblings.slice(index + 1));
  replaceSurroundings(kept.parentElement, counterpart.parentElement);
}

// Moves the content of `newMain` into `main`, preserving open details, edited fields and focus.
function updateContent(main, newMain) {
  const newDetails = selectAll("details", newMain);
  selectAll("details", main).forEach((details, index) => newDetails[index]?.toggleAttribute("open", details.open));
  for (const field of selectAll("[data-edited]", main)) {
    const newField = newMain.querySelector(`[name=${field.name}]`);
    if (newField) Object.assign(newField, { value: field.value }).dataset.edited = "";
  }
  const focused = document.activeElement;
  const counterpart = focused.matches("select, [type=search]") && newMain.querySelector(`[name=${focused.name}]`);
  const getKey = (element) => element.getAttribute("href") ?? element.value + element.textContent;
  const focusedKey = main.contains(focused) && getKey(focused);
  if (counterpart) replaceSurroundings(focused, counterpart);
  else main.replaceChildren(...newMain.childNodes);
  updateControls();
  selectAll("a, button, input, summary", main).find((element) => getKey(element) === focusedKey)?.focus({ preventScroll: true });
}

// A page with `data-live` is fetched at that interval, and any other once the store has changed.
async function pollForUpdates(main, previousHtml) {
  let { live, version } = main.dataset;
  while (true) {
    await new Promise((resolve) => setTimeout(resolve, live ?? IDLE_POLL_INTERVAL_MS));
    if (document.hidden || !getSelection().isCollapsed) continue;
    if (!live && (await fetchText("version")) === version) continue;
    const newMain = await fetchMain(location.href);
    ({ live, version } = newMain.dataset);
    if (main.querySelector("#answer")) await loadDeferredContent(newMain);
    if (newMain.innerHTML === previousHtml) continue;
    previousHtml = newMain.innerHTML;
    updateContent(main, newMain);
    await loadDeferredContent(main);
  }
}

const readSelection = () => JSON.parse(sessionStorage.getItem(SELECTION_KEY)) ?? [];

// Selects the run of a checked control, and otherwise deselects it.
// A third run replaces the second, so one run can be compared with many.
function updateSelection({ value: id, checked, dataset: { label } }) {
  const runs = readSelection().filter((run) => run.id !== id);
  sessionStorage.setItem(SELECTION_KEY, JSON.stringify(checked ? [...runs.slice(0, 1), { id, label }] : runs));
  updateControls();
}

function createSelectedRun({ id, label }) {
  const button = document.getElementById("selected-run").content.firstElementChild.cloneNode();
  return Object.assign(button, { value: id, textContent: label, onclick: () => updateSelection(button) });
}

function updateControls() {
  // Each lane is a single tab stop; the arrow keys move the focus within it.
  selectAll(".lane a:not(:first-of-type)").forEach((bar) => (bar.tabIndex = -1));
  const form = document.querySelector(".run-selection");
  if (!form) return;
  const runs = readSelection();
  selectAll("[name=run]", form).forEach((checkbox) => (checkbox.checked = runs.some((run) => run.id === checkbox.value)));
  form.querySelector(".selected-runs").replaceChildren(...runs.map(createSelectedRun));
  form.querySelector("button:not([type])").disabled = runs.length !== 2;
}

addEventListener("input", ({ target }) => {
  if (target.matches(".filters [name]")) target.dataset.edited = "";
});
addEventListener("change", ({ target }) => {
  if (target.matches(".run-selection input")) updateSelection(target);
});
addEventListener("formdata", ({ target, formData }) => {
  if (!target.matches(".run-selection")) return;
  formData.delete("run");
  readSelection().forEach((run) => formData.append("run", run.id));
});
addEventListener("keydown", (event) => {
  if (event.altKey || event.ctrlKey || event.metaKey) return;
  const bars = event.target.closest(".lane") ? selectAll("a", event.target.closest(".lane")) : [];
  const next = {
    ArrowLeft: bars[bars.indexOf(event.target) - 1],
    ArrowRight: bars[bars.indexOf(event.target) + 1],
    "/": !event.target.matches("input, select") && document.querySelector("[type=search]"),
  }[event.key];
  if (next) {
    event.preventDefault();
    next.focus();
  }
});
// This event also follows Back and Forward, when the browser has restored outdated checkboxes.
addEventListener("pageshow", () => {
  updateControls();
  selectAll("mark.selected").at(-1)?.scrollIntoView({ block: "center" });
});

const main = document.querySelector("main");
const initialHtml = main.innerHTML;
loadDeferredContent(main)
  .then(() => pollForUpdates(main, initialHtml))
  .catch(() => (document.getElementById("stopped").hidden = false));
